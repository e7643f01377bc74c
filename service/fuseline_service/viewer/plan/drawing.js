// The drawing of a plan: a box for each partition, or for its copies in repeated layers.

import { h, replace, svg } from "../dom.js";
import { count, engineTitle } from "../format.js";
import { drawEdges, edgesOf } from "./edges.js";
import { fold } from "./folding.js";
import { details, speedAlone, timesOf, TONES, toneOf } from "./partition.js";

// Views and the arithmetic of shapes say little about what a partition computes.
const PLUMBING = new Set(
  `Cast Concat Constant ConstantOfShape Expand Flatten Identity Range Reshape Shape Slice Split
   Squeeze Transpose Unsqueeze`.split(/\s+/),
);
const narrow = matchMedia("(max-width: 860px)"); // as in drawing.css

const column = (layers, position) => layers.map((layer) => layer[position]);

/** Our time and stock's, over all the layers; or nothing, unless each is applied and was timed. */
function totalTimes(copies) {
  const times = copies.map((part) => part.state === "applied" && timesOf(part).at(-1)?.ms);
  return times.every(Boolean) ? times.reduce((a, b) => [a[0] + b[0], a[1] + b[1]]) : [];
}

export class Drawing {
  /** Each has a `box`, and the `copies` that it stands for: one partition from each layer. */
  rows = [];
  places = new Map();
  panel = h("aside.details.card", { "aria-label": "The selected partition" });
  lines = svg("svg", { class: "edges", "aria-hidden": "true" });

  constructor(plan, signal) {
    const folded = fold(plan.partitions);
    const totals = folded.flatMap((layers) =>
      layers[0].flatMap((_, position) => totalTimes(column(layers, position))),
    );
    this.longest = Math.max(0, ...totals);
    const blocks = folded.map((layers) => this.block(layers));
    this.edges = edgesOf(this.places);
    const keys = {
      role: "group",
      "aria-label": "Partitions",
      onkeydown: (event) => this.onKey(event),
    };
    this.flow = h("div.flow", keys, this.lines, blocks);
    const caption =
      this.longest > 0 &&
      h("small", "Bars show the time in all layers: Fuseline's above, stock ORT's below.");
    this.columns = h("div.drawing", h("div.canvas.card", this.flow, caption));
    const tones = new Set(plan.partitions.map(toneOf));
    const legend = Object.entries(TONES)
      .filter(([tone]) => tones.has(tone))
      .map(([tone, words]) => h("li", { "data-tone": tone, title: words.meaning }, words.word));
    this.element = h(
      "section",
      { hidden: !this.rows.length },
      h("div.heading", h("h2", "Partitions"), h("ul.legend", legend)),
      this.columns,
    );
    if (!this.rows.length) return;

    const observer = new ResizeObserver(() => this.draw());
    observer.observe(this.flow);
    signal.addEventListener("abort", () => observer.disconnect());
    narrow.addEventListener("change", () => this.select(this.selected), { signal });
    const largest = plan.partitions.reduce((a, b) => (b.nodes.length > a.nodes.length ? b : a));
    this.select((plan.partitions.find((part) => part.fallback) ?? largest).id);
  }

  block(layers) {
    const boxes = layers[0].map((_, position) => {
      const copies = column(layers, position);
      const row = { index: this.rows.length, layers, copies, box: this.box(copies) };
      row.box.addEventListener("click", () => this.selectRow(row));
      this.rows.push(row);
      copies.forEach((part, layer) => this.places.set(part.id, { part, row, layer }));
      return row.box;
    });
    if (layers.length === 1) return boxes;
    const label = h("span.times", { "aria-hidden": "true" }, `× ${layers.length}`);
    return h(
      "div.repeat",
      { role: "group", "aria-label": `${layers.length} layers like this` },
      label,
      boxes,
    );
  }

  box(copies) {
    const part = copies.at(-1);
    const sizes = copies.map(({ nodes }) => nodes.length);
    const [least, most] = [Math.min(...sizes), Math.max(...sizes)];
    const common = [...new Set(part.operators)].filter((type) =>
      copies.every((copy) => copy.operators.includes(type)),
    );
    const telling = common.filter((type) => !PLUMBING.has(type));
    return h(
      "button.box",
      { "data-tone": toneOf(part) },
      h(
        "span.name",
        engineTitle(part.engine),
        h("small", `${least < most ? `${least}–` : ""}${count(most, "node")}`),
      ),
      h("span.operators", (telling.length ? telling : common).join(" · ")),
      h("span.state", TONES[toneOf(part)].word),
      this.verdict(copies),
    );
  }

  /** Its time beside stock's, on one scale for the whole drawing. */
  verdict(copies) {
    const [planned, stock] = totalTimes(copies);
    if (!planned) return null;
    const { speed, text } = speedAlone(stock, planned);
    const bar = (ms) => ({ style: { width: `${(100 * ms) / this.longest}%` } });
    return h(
      "span.verdict",
      { "data-speed": speed },
      h("span.time-bars", h("span.ours", bar(planned)), h("span", bar(stock))),
      h("span", text),
    );
  }

  draw() {
    drawEdges(
      this.lines,
      this.flow,
      this.rows,
      this.edges,
      this.places.get(this.selected).row.index,
    );
  }

  select(id) {
    this.selected = id;
    const place = this.places.get(id);
    for (const { box } of this.rows) {
      box.setAttribute("aria-pressed", box === place.row.box);
      box.tabIndex = box === place.row.box ? 0 : -1; // the arrow keys move within the drawing
    }
    const focused = this.panel.contains(document.activeElement) && document.activeElement.id;
    replace(
      this.panel,
      details(place, this.places, { select: (n) => this.select(n), reveal: (n) => this.reveal(n) }),
    );
    if (narrow.matches) place.row.box.after(this.panel);
    else this.columns.append(this.panel);
    if (focused) document.getElementById(focused)?.focus();
    this.draw();
  }

  /** Stays in the same layer, if the row is in the same block. */
  selectRow(row) {
    const from = this.places.get(this.selected);
    this.select(row.copies[row.layers === from.row.layers ? from.layer : 0].id);
    row.box.focus();
  }

  reveal(id) {
    this.select(id);
    const { box } = this.places.get(id).row;
    box.focus({ preventScroll: true });
    box.scrollIntoView({ block: narrow.matches ? "start" : "center" });
  }

  onKey(event) {
    if (!event.target.matches(".box") || event.altKey || event.ctrlKey || event.metaKey) return;
    const { row, layer } = this.places.get(this.selected);
    const rows = {
      ArrowUp: row.index - 1,
      ArrowDown: row.index + 1,
      Home: 0,
      End: this.rows.length - 1,
    };
    const layers = { ArrowLeft: layer - 1, ArrowRight: layer + 1 };
    const [nextRow, nextCopy] = [this.rows[rows[event.key]], row.copies[layers[event.key]]];
    if (nextRow) this.selectRow(nextRow);
    if (nextCopy) this.select(nextCopy.id);
    if (nextRow || nextCopy) event.preventDefault();
  }
}

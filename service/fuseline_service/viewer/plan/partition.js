// All that the plan says of one partition.

import { facts, h, prose } from "../dom.js";
import { bytes, count, duration, engineTitle, gainOrLoss, sentence } from "../format.js";

const MARGIN_ALONE = 0.25; // tuning needs this margin to hand a partition to ONNX Runtime

/** Each state has one `word`, in the boxes, the legend, the details and the findings. */
export const TONES = {
  applied: {
    word: "applied",
    meaning: "Fuseline runs this in place of the source nodes.",
  },
  inherited: {
    word: "inherited",
    meaning: "ONNX Runtime already runs this as one kernel, so it is left alone.",
    work: "is inherited: ORT already runs it as single kernels",
  },
  fallback: {
    word: "fallback",
    meaning: "Fuseline recognised this pattern, but ONNX Runtime runs the source nodes.",
    work: "fell back",
  },
  unexpected: {
    word: "unexpected fallback",
    meaning: "The source nodes run, because something went wrong.",
    work: "fell back unexpectedly",
  },
  portable: {
    word: "portable",
    meaning: "Fuseline does not fuse these nodes, so ONNX Runtime runs them as they are.",
    work: "is in operators that Fuseline does not fuse",
  },
};

export function toneOf(part) {
  if (part.fallback?.unexpected) return "unexpected";
  return part.state === "analyzed" ? "portable" : part.state;
}

/** For each request that it was timed at, smallest first: our time and stock's. */
export function timesOf({ timing }) {
  const sizes = ["small", "large"].filter((size) => timing[`${size}_ms`]);
  return sizes.map((size) => ({ size, ms: [timing[`${size}_ms`], timing[`${size}_stock_ms`]] }));
}

/** A partition is timed alone and for few runs, so a small difference tells nothing. */
export function speedAlone(stock, planned) {
  const apart = Math.max(stock, planned) > (1 + MARGIN_ALONE) * Math.min(stock, planned);
  if (!apart) return { speed: "similar", text: "similar" };
  return { speed: planned < stock ? "faster" : "slower", text: gainOrLoss(stock, planned) };
}

export const stateLabel = (part) =>
  TONES[toneOf(part)].word + (part.fallback ? `: ${part.fallback.code}` : "");

export function details({ part, row, layer }, places, { select, reveal }) {
  const tone = toneOf(part);
  const source = (id) =>
    h(
      "button.link",
      { onclick: () => reveal(id) },
      `${engineTitle(places.get(id).part.engine)} #${id}`,
    );
  const layers = h(
    "select",
    { id: "layer", "aria-label": "Layer", onchange: (event) => select(Number(event.target.value)) },
    row.copies.map(({ id }, n) =>
      h("option", { value: id, selected: n === layer }, `Layer ${n + 1} of ${row.copies.length}`),
    ),
  );
  return h(
    "div.stack",
    { "data-tone": tone },
    h(
      "header",
      h("h3", engineTitle(part.engine), h("span.muted", ` #${part.id}`)),
      h("span.pill", stateLabel(part)),
      row.copies.length > 1 && layers,
    ),
    h(
      "p",
      part.fallback ? sentence(part.fallback.message) : TONES[tone].meaning,
      part.note && ` ${sentence(part.note)}`,
    ),
    part.fallback && h("div.advice", h("h4", "What to do"), h("p", prose(part.fallback.advice))),
    facts({
      Kernel: part.kernel && h("span.mono", part.kernel),
      Precision: part.precision,
      Reads: part.reads.length && h("span.sources", part.reads.map(source)),
      Saves: part.saved.length && h("span.mono", part.saved.join(", ")),
      Workspace: part.workspace_bytes && bytes(part.workspace_bytes),
      Deterministic: !part.deterministic && "No",
    }),
    timesOf(part).map(comparison),
    h("div", h("h4", count(part.nodes.length, "source node")), nodeList(part)),
  );
}

function comparison({ size, ms: [planned, stock] }) {
  const line = (title, ms, bar) => [
    h("span", title),
    h("span.time-bars", h(bar, { style: { width: `${(100 * ms) / Math.max(planned, stock)}%` } })),
    h("span", duration(ms)),
  ];
  const { speed, text } = speedAlone(stock, planned);
  return h(
    "div",
    { "data-speed": speed },
    h("h4", `Timed alone, on a ${size} request`, h("b", text)),
    h("div.timings", line("Fuseline", planned, "span.ours"), line("Stock ORT", stock, "span")),
  );
}

function nodeList({ nodes, operators }) {
  const entry = (name, index) => h("li", h("span", operators[index]), h("code", name));
  return h("ol.nodes", { tabindex: 0, "aria-label": "Source nodes" }, nodes.map(entry));
}

// A plan's four headlines: how fast, how much, how right, and whether it batches.

import { facts, h } from "../dom.js";
import { count, duration, elements, ratio, scientific, sentence, speedup } from "../format.js";
import { stateBar } from "../status.js";

const tile = (title, headline, aside, ...details) =>
  h(
    "section.tile",
    h("h2", title),
    h("p.headline", headline, aside && h("span", ` ${aside}`)),
    details,
  );

export function summary(model, plan) {
  const { enabled, reason } = plan.batching;
  const batching = tile("Batching", enabled ? "On" : "Off", null, h("p", sentence(reason)));
  return h(
    "div.tiles.card",
    speed(model, plan),
    fusion(plan.counts),
    error(plan.verification),
    batching,
  );
}

function speed(model, plan) {
  if (!plan.counts.applied) {
    return tile(
      "Speed-up",
      "None",
      null,
      h("p", "No kernel of ours is applied, so ONNX Runtime runs the source."),
    );
  }
  if (!plan.speedup.length) {
    const why = plan.options.tuning === "off" ? "Tuning was off." : "No request could be timed.";
    return tile("Speed-up", "Not timed", null, h("p", why));
  }
  const lap = ({ shapes, stock_ms: stock, planned_ms: planned }) => {
    const largest = Object.values(shapes).sort((a, b) => elements(b) - elements(a))[0];
    const where = largest?.length ? ` at ${largest.join("×")}` : "";
    return h(
      "p",
      { title: ratio(stock, planned) },
      `${duration(stock)} → `,
      h("b", duration(planned)),
      where,
    );
  };
  return tile("Speed-up", speedup(model), "over stock ORT", plan.speedup.toReversed().map(lap));
}

function fusion(counts) {
  return tile(
    "Fused",
    counts.applied + counts.inherited,
    `of ${counts.recognized} recognised`,
    stateBar(counts),
    h(
      "p",
      `${count(counts.source_operations, "node")} in ${count(counts.partitions, "partition")}.`,
    ),
  );
}

function error({ scope, relative_error: worst, tolerance, note }) {
  const remark = note && h("p", sentence(note));
  if (scope === "none") return tile("Verified error", "Not verified", null, remark);
  const what =
    scope === "model"
      ? "every output agrees with the source's"
      : "each kernel agrees with its source nodes";
  const headline = worst == null ? "Agrees" : scientific(worst);
  return tile(
    "Verified error",
    headline,
    `of ${scientific(tolerance)} allowed`,
    h("p", `In relative L2, ${what}.`),
    remark,
  );
}

export function provenance(model, plan) {
  const { noise_floor: floor, shapes } = plan.verification;
  const request = (inputs) =>
    Object.entries(inputs).map(([name, shape]) => `${name} [${shape.join(", ")}]`);
  const options = Object.entries(plan.options).map(
    ([name, value]) => `${name}: ${JSON.stringify(value)}`,
  );
  return h(
    "section",
    h("div.heading", h("h2", "About this plan")),
    h(
      "div.card.padded",
      facts({
        "Verified at":
          shapes.length && shapes.map((inputs) => h("div.mono", request(inputs).join(", "))),
        "Noise floor":
          floor != null && `${scientific(floor)}, which is how far the source is from itself`,
        Padding: plan.padding && sentence(plan.padding.note),
        Options: h("span.mono", options.join(", ")),
        "Graph hash": h("span.mono", plan.graph_hash),
        Decisions: model.plan_cached ? "From the plan cache" : "Made for this upload",
      }),
    ),
  );
}

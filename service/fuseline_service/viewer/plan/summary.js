// A plan's four headlines: how much is ours, how fast, how right, and whether it batches.

import { facts, h } from "../dom.js";
import {
  count,
  duration,
  elements,
  largestTiming,
  percent,
  scientific,
  sentence,
  speedRatio,
} from "../format.js";
import { shareBar } from "../status.js";
import { TONES, toneOf } from "./partition.js";

const WORTH_TELLING = 0.01; // of the arithmetic

const tile = (title, headline, aside, ...details) =>
  h(
    "section.tile",
    h("h2", title),
    h("p.headline", headline, aside && h("span", ` ${aside}`)),
    details,
  );

export function summary(plan) {
  const { enabled, reason } = plan.batching;
  const unshared = enabled && plan.padding?.reason;
  const batching = tile("Batching", enabled ? "On" : "Off", null, [
    h("p", sentence(reason)),
    unshared && h("p", sentence(`texts of different lengths can't share a batch: ${unshared}`)),
  ]);
  return h("div.tiles.card", work(plan), speed(plan), error(plan), batching);
}

function speed(plan) {
  const timings = plan.speedup.toReversed().map(timing);
  if (!plan.counts.applied) {
    const why = "No Fuseline kernel is applied, so ONNX Runtime runs the source model.";
    return tile("Speed-up", "None", null, h("p", why), timings);
  }
  const largest = largestTiming(plan);
  if (!largest) {
    const why = plan.options.tuning === "off" ? "Tuning was off." : "No request could be timed.";
    return tile("Speed-up", "Not timed", null, h("p", why));
  }
  const aside = { faster: "over stock ORT", same: "beyond noise", slower: "than stock ORT" };
  const form =
    largest.stock_form === "exact" &&
    h("p", "Stock ORT ran a copy with exact sums: the upload's can saturate without VNNI.");
  return tile("Speed-up", speedRatio(largest), aside[largest.verdict], timings, form);
}

function timing({ shapes, stock_ms: stock, planned_ms: planned, noise, verdict }) {
  const largest = Object.values(shapes).sort((a, b) => elements(b) - elements(a))[0];
  return h(
    "p",
    `${duration(stock)} → `,
    h(verdict === "faster" ? "b" : "span", duration(planned)),
    largest?.length ? ` at ${largest.join("×")}` : "",
    verdict && `: ${verdict}, noise ${Math.round(100 * noise)}%`,
  );
}

/** Our share of the arithmetic, and where the rest is, which explains a low one. */
function work({ work_share: ours, partitions, counts }) {
  const applied = h("p", `${counts.applied} of ${count(counts.partitions, "partition")} applied.`);
  if (ours == null) return tile("Work on our kernels", "Not estimated", null, applied);
  const total = partitions.reduce((sum, { flops }) => sum + flops, 0) || 1;
  const shares = Object.fromEntries(Object.keys(TONES).map((tone) => [tone, 0]));
  for (const part of partitions) shares[toneOf(part)] += part.flops / total;
  const rest = Object.entries(shares)
    .filter(([tone, share]) => tone !== "applied" && share > WORTH_TELLING)
    .sort(([, a], [, b]) => b - a)
    .map(([tone, share]) => h("p", `${percent(share)} ${TONES[tone].work}.`));
  return tile(
    "Work on our kernels",
    percent(ours),
    "of the arithmetic",
    shareBar(shares, percent),
    applied,
    rest,
  );
}

/** How many layers have each type, where that is a choice of ours or the types differ. */
function precisions({ partitions, options }) {
  const layers = partitions.filter((part) => part.precision);
  const types = [...Map.groupBy(layers, (part) => part.precision)];
  if (types.length < (options.precision === "int8" ? 1 : 2)) return null;
  types.sort(([, a], [, b]) => b.length - a.length);
  const counts = types.map(([type, parts]) => `${parts.length} in ${type}`);
  return h("p", `Layers with weights: ${counts.join(", ")}.`);
}

export function suggestion(plan) {
  return plan.suggestion && h("p.suggestion", h("b", "Suggestion: "), `${plan.suggestion}.`);
}

function error(plan) {
  const { scope, relative_error: worst, tolerance, note } = plan.verification;
  const remark = [precisions(plan), note && h("p", sentence(note))];
  if (scope === "none") return tile("Verified error", "Not verified", null, remark);
  const what =
    scope === "model"
      ? "every output agrees with the source's"
      : "each kernel agrees with its source nodes";
  const headline = worst == null ? "Agrees" : scientific(worst);
  return tile(
    "Verified error",
    headline,
    worst > tolerance ? "within the source's own noise" : `of ${scientific(tolerance)} allowed`,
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
          floor != null && `${scientific(floor)}: how far rounding alone moves the source`,
        Padding: plan.padding?.mask && sentence(plan.padding.note),
        Options: h("span.mono", options.join(", ")),
        "Graph hash": h("span.mono", plan.graph_hash),
        Decisions: model.plan_cached ? "From the plan cache" : "Made for this upload",
      }),
    ),
  );
}

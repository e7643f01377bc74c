// How a version is doing: its state, its way through a build, and what became of its partitions.

import { h } from "./dom.js";
import { sentence } from "./format.js";

// In the order of a build. A build skips those that it does not need.
const STAGES = {
  uploading: "Sending the files",
  waiting: "Waiting for its turn",
  loading: "Loading the model",
  recognising: "Recognising what can be fused",
  compiling: "Choosing and compiling kernels",
  "running the source": "Running the source, for reference",
  "verifying partitions": "Verifying each kernel",
  tuning: "Tuning",
  "choosing types": "Choosing each layer's precision",
  "verifying the model": "Verifying the whole model",
  "timing against stock": "Timing against stock ONNX Runtime",
  "planning generation": "Planning generation",
  "verifying generation": "Verifying generation",
  "warming up": "Warming up",
};

const inactive = (model) => model.state === "ready" && !model.default_version;

export function statePill(model) {
  const state = inactive(model) ? "inactive" : model.state;
  return h("span.pill", { "data-tone": state }, state);
}

/** What the model's callers may run into, as sentences. */
export function warnings(model) {
  const all = inactive(model) ? ["no version is the default, so a request must name one"] : [];
  return all.concat(model.warnings ?? []).map(sentence);
}

export function stageList(stage, detail = "") {
  const stages = stage in STAGES ? STAGES : { ...STAGES, [stage]: stage };
  const reached = Object.keys(stages).indexOf(stage);
  const step = (title, index) =>
    h(
      index < reached ? "li.passed" : "li",
      { "aria-current": index === reached && "step" },
      title,
      index === reached && h("span.muted", detail),
    );
  return h("ol.stages", { "aria-label": "Stages of the build" }, Object.values(stages).map(step));
}

/** One bar, shared among the states of the recognised partitions. */
export function stateBar(counts) {
  const shares = {
    applied: counts.applied,
    inherited: counts.inherited,
    fallback: counts.fallback - counts.unexpected_fallback,
    unexpected: counts.unexpected_fallback,
  };
  return shareBar(shares, String);
}

/** One bar, shared among tones. `spell` says a share in words, for a screen reader. */
export function shareBar(shares, spell) {
  const present = Object.entries(shares).filter(([, share]) => share);
  const label = present.map(([tone, share]) => `${spell(share)} ${tone}`).join(", ");
  return h(
    "span.state-bar",
    { role: "img", "aria-label": label || "none" },
    present.map(([tone, share]) => h("span", { "data-tone": tone, style: { flexGrow: share } })),
  );
}

// Numbers and names, as people read them.

const ENGINES = {
  attention: "Attention",
  convolution: "Convolution",
  elementwise: "Elementwise",
  gated_ffn: "Gated feed-forward",
  grouped_moe: "Mixture of experts",
  linear_epilogue: "Linear",
  portable: "Portable",
  qkv_projection: "QKV projection",
  residual_norm: "Residual + norm",
  vision_preprocess: "Image preprocessing",
};

export const engineTitle = (engine) => ENGINES[engine] ?? engine;

export const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

export const count = (n, one, many = `${one}s`) =>
  `${n.toLocaleString("en")} ${n === 1 ? one : many}`;

export const duration = (ms) => (ms < 1 ? `${number(ms * 1000)} µs` : `${number(ms)} ms`);

export const ratio = (stockMs, plannedMs) => `${(stockMs / plannedMs).toFixed(2)}×`;

export const scientific = (value) => (value ? value.toExponential(1).replace(".0e", "e") : "0");

export const elements = (shape) => shape.reduce((product, size) => product * size, 1);

export function bytes(size) {
  const power = Math.min(3, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return `${number(size / 1000 ** power)} ${["B", "kB", "MB", "GB"][power]}`;
}

/** The planner's reasons are clauses. Those that start with a name or an option keep its case. */
export function sentence(clause) {
  const opened = clause.replace(/^[a-z]+(?=[ ,])/, (word) => word[0].toUpperCase() + word.slice(1));
  return /[.?]$/.test(opened) ? opened : `${opened}.`;
}

/** The speed-up at the largest request that was timed. With no kernel of ours, stock serves. */
export function speedup(model) {
  const lap = model.counts?.applied ? model.speedup?.at(-1) : null;
  return lap && ratio(lap.stock_ms, lap.planned_ms);
}

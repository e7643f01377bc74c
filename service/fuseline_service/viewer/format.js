// Numbers and names, as people read them.

const ACRONYMS = { ffn: "FFN", moe: "MoE", qkv: "QKV" };

export function engineTitle(engine) {
  const words = engine.replace(/[a-z]+/g, (word) => ACRONYMS[word] ?? word).replaceAll("_", " ");
  return words[0].toUpperCase() + words.slice(1);
}

/** Rounded down, so that 100% means all of it. */
export const percent = (share) => `${Math.floor(Math.round(share * 10000) / 10) / 10}%`;

export const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

export const count = (n, one, many = `${one}s`) =>
  `${n.toLocaleString("en")} ${n === 1 ? one : many}`;

export const duration = (ms) => (ms < 1 ? `${number(ms * 1000)} µs` : `${number(ms)} ms`);

/** A loss is spelled out, since "0.80×" looks like any gain at a glance. */
export const gainOrLoss = (stockMs, plannedMs) =>
  stockMs >= plannedMs
    ? `${(stockMs / plannedMs).toFixed(2)}×`
    : `${(plannedMs / stockMs).toFixed(2)}× slower`;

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

/** The ratio of one entry of `speedup`, but only where it is beyond the noise. */
export function speedRatio({ stock_ms: stock, planned_ms: planned, verdict }) {
  if (!verdict) return "Not judged";
  return verdict === "same" ? "No gain" : gainOrLoss(stock, planned);
}

/** The timing of the largest request. With no kernel of ours, stock serves. */
export const largestTiming = (model) => (model.counts?.applied ? model.speedup?.at(-1) : null);

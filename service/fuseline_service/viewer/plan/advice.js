// What to do about each kind of fallback and near miss.

const DEFECT =
  "This is a defect in Fuseline, and verification caught it: your answers are right. Please " +
  "report it, with this plan and what `fuseline doctor` prints.";
const SIZES = "Where you can choose the layer's sizes, use multiples of 16 and export it again.";

const FALLBACKS = {
  unavailable:
    "ONNX Runtime runs these nodes, and the answers are right. To have them fused, export in fp32 " +
    "or serve on a device that has the kernel. If no input could verify it, upload a `sample`.",
  invalid_config: `ONNX Runtime runs these nodes, since the kernel does not suit their sizes. ${SIZES}`,
  vectorization: `ONNX Runtime runs these nodes, since their data is not aligned for the kernel. ${SIZES}`,
  slower:
    "Nothing: the faster version serves. If your requests have other shapes, upload one as a `sample`.",
  accuracy:
    "Upload with a larger `tolerance` if you can accept that error, or with a finer `precision`.",
  execution: DEFECT,
  mismatch: DEFECT,
};

// The reason for a `policy` fallback names its option.
const OPTIONS = {
  disabled_engines: "Upload or replan without this engine in `disabled_engines`.",
  allow_recompute: "Upload or replan with `allow_recompute` on, or export without that output.",
  require_deterministic:
    "If the last bits may vary between runs, upload with `require_deterministic` off.",
  max_workspace_bytes: "Upload or replan with a larger `max_workspace_bytes`, or 0 for no limit.",
};

// What each engine needs to find.
const PATTERNS = {
  attention: "`softmax(scale · Q Kᵀ + mask) V`, with Softmax over the keys and no step between",
  gated_ffn: "`activation(x Wg) · (x Wu)`, with neither half used elsewhere",
  grouped_moe:
    'top-k experts whose weights are gathered, as `experts_implementation="batched_mm"` gives',
  linear_epilogue: "a product with a constant weight and bias, then ReLU, SiLU or GELU",
  qkv_projection: "products of one input with constant weights",
  residual_norm: "LayerNorm or RMSNorm over the last axes, with a constant scale and bias",
};

export function fallbackAdvice({ code, message }) {
  if (code !== "policy") return FALLBACKS[code];
  const option = Object.keys(OPTIONS).find((name) => message.includes(name));
  return OPTIONS[option] ?? "Upload or replan without the option that rules it out.";
}

export function nearMissAdvice({ engine }) {
  const pattern = PATTERNS[engine] ?? "the plain form of this layer";
  return `ONNX Runtime runs it, and the answers are right. To have it fused, export it as ${pattern}.`;
}

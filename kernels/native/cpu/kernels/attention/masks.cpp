// Finds which masks change a tile of scores, and whether they hide all of it.
#include "cpu/kernels/attention/head.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace {

struct Bounds {
  float low, high;
};

Bounds bounds(const Mask& mask, Range queries, Range keys) {
  return with_values(mask, queries.first, keys.first, [&](auto* values) -> Bounds {
    const int64_t rows = mask.query_stride ? queries.count : 1;
    const int64_t columns = mask.key_stride ? keys.count : 1;
    Vec low = splat(values[0]), high = low;
    Ints nan{};
    const Vec corner = low;
    for (int64_t row = 0; row < rows; ++row, values += mask.query_stride)
      for (int64_t column = 0; column < columns; column += kLanes) {
        Vec v = gather(values + column * mask.key_stride, mask.key_stride, columns - column);
        if (columns - column < kLanes) v = first_lanes(columns - column) ? v : corner;
        low = min(low, v), high = max(high, v), nan |= v != v;
      }
    return {min(nan ? splat(-kInfinity) : low), max(nan ? splat(kInfinity) : high)};
  });
}

float magnitude(const float* matrix, int64_t stride, Range rows, int64_t columns) {
  const Mask elements{Mask::kBias, 0, false, 0, reinterpret_cast<const char*>(matrix), stride, 1};
  const Bounds found = bounds(elements, rows, {0, columns});
  return -found.low > found.high ? -found.low : found.high;
}

}  // namespace

float score_bound(const Head& head, Range queries, Range keys) {
  if (head.head_size == 0) return 0;
  const float product = magnitude(head.q, head.q_stride, queries, head.head_size) *
                        magnitude(head.k, head.k_stride, keys, head.head_size) * head.head_size;
  return (product + head.score_grid.scale) * __builtin_fabsf(head.scale);
}

Masking survey_masks(const Head& head, Range queries, Range keys) {
  unsigned active = 0;
  float ceiling = 0;  // the most that the masks so far leave of an ordinary score
  for (int i = 0; i < head.mask_count; ++i) {
    const Mask& mask = head.masks[i];
    if (mask.kind == Mask::kBias) {
      const Bounds bias = bounds(mask, queries, keys);
      if (bias.low != 0 || bias.high != 0) active |= 1u << i;
      ceiling += bias.high;
      continue;
    }
    bool hides_all = lead(mask, queries.first + queries.count - 1, keys.first) > 0;
    bool hides_any = lead(mask, queries.first, keys.first + keys.count - 1) > 0;
    if (mask.values && !hides_all) {
      const Bounds keep = bounds(mask, queries, keys);
      hides_all = keep.high == 0;
      hides_any |= keep.low == 0;
    }
    if (!hides_any) continue;
    active |= 1u << i;
    const float hidden = mask.kind == Mask::kReplaces ? mask.fill : ceiling + mask.fill;
    if (hides_all || hidden > ceiling || hidden != hidden) ceiling = hidden;
  }
  return {active, ceiling};
}

}  // namespace fuseline::cpu::FUSELINE_ISA

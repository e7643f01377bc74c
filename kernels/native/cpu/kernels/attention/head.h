// One head of problems/attention.py, and what its masks do to a tile of scores.
#pragma once

#include "cpu/kernels/grid.h"

namespace fuseline::cpu::FUSELINE_ISA {

constexpr int kMaxHeadSize = 256;
constexpr int kMaxMasks = 8;
constexpr float kDeadScore = -1e9f;
constexpr float kFaintScore = -1e3f;  // a tile that masks push this low is likely to weigh nothing
constexpr float kVanishing = 110;     // in fp32, the exponential of minus this is 0

struct Mask {
  enum Kind { kBias, kAdds, kReplaces } kind;
  float fill;
  bool causal;
  int64_t causal_offset;
  const char* values;  // floats for a bias; otherwise booleans, or null
  int64_t query_stride, key_stride;
};

struct Head {
  int64_t keys, head_size, value_size;
  float scale;
  bool zeroes_nan;
  Grid score_grid, probability_grid;
  const float *q, *k, *v;
  float* out;
  int64_t q_stride, k_stride, v_stride, out_stride;
  int mask_count;
  Mask masks[kMaxMasks];

  // The scale goes into the queries, unless their products are rounded first.
  float query_factor() const { return score_grid ? 1 : scale; }
};

struct Range {
  int64_t first, count;
};

struct Masking {
  unsigned active;  // a bit for each mask that changes a score of the tile
  float ceiling;    // the highest value of a score of 0 after the masks
};

Masking survey_masks(const Head& head, Range queries, Range keys);

// A bound on the magnitude of the tile's scores before the masks, from those of Q and K.
float score_bound(const Head& head, Range queries, Range keys);

// Each computes the output of some queries: up to kBestStrip of them, or one.
void attend_block(const Head& head, Range queries);
void attend_row(const Head& head, int64_t query);

// Feeds `softmax` the keys in tiles. An online Softmax takes them in any order, so masked tiles
// wait until it is known whether they weigh anything beside the others, which they seldom do.
// Probabilities can be rounded only once their sum is known, so then `absorb` leaves V alone, and
// `weigh` gets the same tiles again, in the same order.
template <class Softmax>
void sweep_keys(const Head& head, Range queries, int64_t tile_keys, Softmax& softmax) {
  int64_t edge = head.keys;  // a tile ends where causality starts to hide keys from all queries
  for (int i = 0; i < head.mask_count; ++i)
    if (head.masks[i].causal)
      edge = least(edge, most(0, queries.first + queries.count + head.masks[i].causal_offset));

  const auto sweep = [&](auto is_due, auto take) {
    for (Range keys{0, 0}; (keys.first += keys.count) < head.keys;) {
      keys.count = least(tile_keys, (keys.first < edge ? edge : head.keys) - keys.first);
      const Masking masking = survey_masks(head, queries, keys);
      if (is_due(keys, masking.ceiling)) (softmax.*take)(keys, masking.active);
    }
  };
  bool dead = false, faint = false;
  const auto is_live = [&](Range, float ceiling) {
    const bool waits = ceiling <= kFaintScore;
    (ceiling <= kDeadScore ? dead : faint) |= waits;
    return !waits;
  };
  sweep(is_live, &Softmax::absorb);
  const float peak = dead || faint ? softmax.lowest_peak() : 0;
  const bool starved = !(peak > kDeadScore / 2);
  const auto shows_through = [&](Range keys, float ceiling) {
    if (ceiling <= kDeadScore) return starved;
    return ceiling <= kFaintScore &&
           !(ceiling + score_bound(head, queries, keys) < peak - kVanishing);
  };
  if (faint || starved) sweep(shows_through, &Softmax::absorb);
  if (head.probability_grid) {
    sweep(is_live, &Softmax::weigh);
    if (faint || starved) sweep(shows_through, &Softmax::weigh);
  }
  softmax.finish();
}

// What is subtracted from scores whose largest is `peak`: -inf minus itself would be NaN.
FUSELINE_INLINE Vec baseline_of(Vec peak) { return peak == -kInfinity ? Vec{} : peak; }

// The weighted values, over the sum of their weights. That is 0 or NaN where Softmax is NaN.
// Rounded weights have been divided already.
FUSELINE_INLINE Vec weighted_mean(const Head& head, Vec values, Vec total, Vec reciprocal) {
  const Vec mean = head.probability_grid ? values : values * reciprocal;
  return head.zeroes_nan || head.keys == 0 ? (total > 0 ? mean : Vec{}) : mean;
}

// `values` are the mask's own; lanes of `future` are set where causality hides the key.
FUSELINE_INLINE Vec apply(const Mask& mask, Vec scores, Vec values, Ints future) {
  if (mask.kind == Mask::kBias) return scores + values;
  const Vec hidden = mask.kind == Mask::kReplaces ? splat(mask.fill) : scores + mask.fill;
  return ((values == 0) | future) ? hidden : scores;
}

// Calls `body` with the mask's values at a query and a key, as floats or as bytes.
template <class Body>
FUSELINE_INLINE auto with_values(const Mask& mask, int64_t query, int64_t key, Body body) {
  const int64_t at = query * mask.query_stride + key * mask.key_stride;
  if (mask.kind == Mask::kBias) return body(reinterpret_cast<const float*>(mask.values) + at);
  return body(reinterpret_cast<const uint8_t*>(mask.values) + at);
}

// How far the key lies past the last one that the query may see; clamped, to suit a vector's lane.
FUSELINE_INLINE int32_t lead(const Mask& mask, int64_t query, int64_t key) {
  constexpr int64_t kFar = 1 << 20;
  return mask.causal ? most(-kFar, least(kFar, key - query - mask.causal_offset)) : -kFar;
}

}  // namespace fuseline::cpu::FUSELINE_ISA

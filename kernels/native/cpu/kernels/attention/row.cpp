// Attention for one query, as in decoding. Here the keys lie along the lanes.
#include "cpu/kernels/activations.h"
#include "cpu/kernels/attention/head.h"
#include "cpu/kernels/gemm.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace {

constexpr int kTileKeys = 128;

class RowSoftmax {
 public:
  RowSoftmax(const Head& head, int64_t query) : head_(head), query_(query) {
    for (int64_t i = 0; i < head.head_size; i += kLanes)
      q_[i / kLanes] =
          load(head.q + query * head.q_stride + i, head.head_size - i) * head.query_factor();
    for (int64_t i = 0; i < head.value_size; i += kLanes) store(out_ + i, Vec{});
  }

  void absorb(Range keys, unsigned active_masks) {
    float weights[kTileKeys];
    Vec peaks = peak_;
    for (int64_t i = 0; i < keys.count; i += kLanes) {
      const Vec scores =
          masked_scores({keys.first + i, least(kLanes, keys.count - i)}, active_masks);
      store(weights + i, scores);
      peaks = max(scores, peaks);
    }
    const Vec peak = splat(max(peaks)), baseline = baseline_of(peak);
    const Vec shrink = decay(peak_ - baseline);
    peak_ = peak;
    totals_ *= shrink;
    for (int64_t i = 0; i < keys.count; i += kLanes) {
      const Vec weight = decay(load(weights + i) - baseline);
      store(weights + i, weight);
      totals_ += weight;
    }
    if (head_.probability_grid) return;
    for (int64_t i = 0; i < head_.value_size; i += kLanes) store(out_ + i, load(out_ + i) * shrink);
    add_values(keys, weights);
  }

  void weigh(Range keys, unsigned active_masks) {
    float weights[kTileKeys];
    const Vec baseline = baseline_of(peak_), reciprocal = splat(1 / sum(totals_));
    for (int64_t i = 0; i < keys.count; i += kLanes) {
      const Vec scores =
          masked_scores({keys.first + i, least(kLanes, keys.count - i)}, active_masks);
      store(weights + i, head_.probability_grid.rounded(decay(scores - baseline) * reciprocal));
    }
    add_values(keys, weights);
  }

  float lowest_peak() const { return peak_[0]; }

  void finish() const {
    const Vec total = splat(sum(totals_));
    for (int64_t i = 0; i < head_.value_size; i += kLanes)
      store(head_.out + query_ * head_.out_stride + i,
            weighted_mean(head_, load(out_ + i), total, 1 / total), head_.value_size - i);
  }

 private:
  void add_values(Range keys, const float* weights) {
    const int64_t size = head_.value_size, whole = size - size % kLanes;
    const float* v = head_.v + keys.first * head_.v_stride;
    for (int64_t i = 0; i < whole; i += kStrip)
      multiply({1, keys.count, least(kStrip, whole - i), weights, 0, 1, v + i, head_.v_stride,
                out_ + i, out_ + i, 0});
    if (whole == size) return;
    Vec rest = load(out_ + whole);
    for (int64_t key = 0; key < keys.count; ++key)
      rest += weights[key] * load(v + key * head_.v_stride + whole, size - whole);
    store(out_ + whole, rest);
  }

  // For up to one vector of keys; the other lanes are -inf.
  Vec masked_scores(Range keys, unsigned active_masks) const {
    Vec products[kLanes] = {};
    for (int64_t i = 0; i < head_.head_size; i += kLanes)
#pragma GCC unroll 16
      for (int key = 0; key < kLanes; ++key) {
        const float* k = head_.k + (keys.first + least(key, keys.count - 1)) * head_.k_stride;
        products[key] += q_[i / kLanes] * load(k + i, head_.head_size - i);
      }
    transpose(products);
    Vec scores{};
    for (const Vec& part : products) scores += part;
    if (head_.score_grid) scores = head_.score_grid.rounded(scores) * head_.scale;

    for (int i = 0; i < head_.mask_count; ++i) {
      if (!(active_masks >> i & 1)) continue;
      const Mask& mask = head_.masks[i];
      const auto read = [&](auto* values) { return gather(values, mask.key_stride, keys.count); };
      scores =
          apply(mask, scores, mask.values ? with_values(mask, query_, keys.first, read) : splat(1),
                lead(mask, query_, keys.first) + lane_numbers(EachLane()) > 0);
    }
    return first_lanes(keys.count) ? scores : splat(-kInfinity);
  }

  const Head& head_;
  const int64_t query_;
  Vec peak_ = splat(-kInfinity), totals_{}, q_[kMaxHeadSize / kLanes];
  float out_[kMaxHeadSize];
};

}  // namespace

void attend_row(const Head& head, int64_t query) {
  RowSoftmax softmax(head, query);
  sweep_keys(head, {query, 1}, kTileKeys, softmax);
}

}  // namespace fuseline::cpu::FUSELINE_ISA

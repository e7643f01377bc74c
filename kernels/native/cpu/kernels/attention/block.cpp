// Attention for a block of queries, which lie along the lanes of the vectors.
//
// Everything is transposed: scores = K Qt, and out = Vt scores. So K and V are the operands that
// the product broadcasts, and are read in place, and Softmax never reduces across a vector.
#include "cpu/kernels/activations.h"
#include "cpu/kernels/attention/head.h"
#include "cpu/kernels/gemm.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace {

constexpr int kTileKeys = 128;  // 3% faster than 64 or 96, on Zen 4; 256 spills from L1
// Where probabilities are rounded, the weights of this many tiles are kept for the second sweep.
constexpr int kKeptTiles = 4;
constexpr int kVectors = kBestStrip / kLanes;

using Line = Vec[kVectors];  // one value for each query

float* floats(Line* lines) { return reinterpret_cast<float*>(lines); }

// Heads lie far apart in memory, so the hardware prefetcher misses them.
FUSELINE_INLINE void prefetch_head(const float* matrix, int64_t row, int64_t stride, int64_t size) {
  const uintptr_t head = reinterpret_cast<uintptr_t>(matrix) + row * stride * sizeof(float);
  for (size_t i = 0; i < size * sizeof(float); i += kLineBytes) prefetch(head + i);
}

// to[column][row] = factor * from[row][column]. Lanes past the last row repeat it.
template <class T>
void load_transposed(const T* from, int64_t row_stride, int64_t column_stride, int64_t rows,
                     int64_t columns, float factor, Line* to) {
  for (int64_t row = 0; row < rows; row += kLanes)
    for (int64_t column = 0; column < columns; column += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        square[i] = gather(from + least(row + i, rows - 1) * row_stride + column * column_stride,
                           column_stride, columns - column);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) to[column + i][row / kLanes] = square[i] * factor;
    }
}

class BlockSoftmax {
 public:
  BlockSoftmax(const Head& head, Range queries)
      : head_(head), queries_(queries), vectors_(ceil_div(queries.count, kLanes)) {
    load_transposed(head.q + queries.first * head.q_stride, head.q_stride, 1, queries.count,
                    head.head_size, head.query_factor(), q_);
    // The output, and the queries of the block that this thread is likely to get next.
    for (int64_t row = queries.first; row < queries.first + queries.count; ++row) {
      prefetch_head(head.out, row, head.out_stride, head.value_size);
      if (row >= kBestStrip) prefetch_head(head.q, row - kBestStrip, head.q_stride, head.head_size);
    }
    for (int v = 0; v < kVectors; ++v) peak_[v] = splat(-kInfinity), total_[v] = Vec{};
  }

  void absorb(Range keys, unsigned active_masks) {
    const int64_t slot = head_.probability_grid ? least(absorbed_++, kKeptTiles) : 0;
    Line* const tile = tiles_[slot];
    score(keys, active_masks, tile);
    for (int v = 0; v < vectors_; ++v) {
      exponentiate(v, keys, tile);
      tile_peaks_[slot][v] = peak_[v];
    }
    if (!head_.probability_grid) add_values(keys, tile);
  }

  void weigh(Range keys, unsigned active_masks) {
    const int64_t slot = least(weighed_++, kKeptTiles);
    Line* const tile = tiles_[slot];
    const bool kept = slot < kKeptTiles;
    if (!kept) score(keys, active_masks, tile);
    const Grid grid = head_.probability_grid;
    for (int v = 0; v < vectors_; ++v) {
      const Vec baseline = baseline_of(peak_[v]);
      const Vec factor = (kept ? decay(tile_peaks_[slot][v] - baseline) : splat(1)) / total_[v];
      for (int64_t key = 0; key < keys.count; ++key)
        tile[key][v] =
            grid.rounded((kept ? tile[key][v] : decay(tile[key][v] - baseline)) * factor);
    }
    add_values(keys, tile);
  }

  float lowest_peak() const {
    Vec lowest = splat(kInfinity);
    for (int v = 0; v < vectors_; ++v)
      lowest = first_lanes(queries_.count - v * kLanes) ? min(lowest, peak_[v]) : lowest;
    return min(lowest);
  }

  void finish() const {
    for (int v = 0; v < vectors_; ++v) {
      const Vec reciprocal = 1 / total_[v];
      float* out = head_.out + (queries_.first + v * kLanes) * head_.out_stride;
      const int64_t rows = least(kLanes, queries_.count - v * kLanes), size = head_.value_size;
      for (int64_t column = 0; column < size; column += kLanes) {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          const Vec values = started_ && column + i < size ? out_[column + i][v] : Vec{};
          square[i] = weighted_mean(head_, values, total_[v], reciprocal);
        }
        transpose(square);
        for (int i = 0; i < rows; ++i)
          store(out + i * head_.out_stride + column, square[i], size - column);
      }
    }
  }

 private:
  void score(Range keys, unsigned active_masks, Line* scores) {
    multiply({keys.count, head_.head_size, queries_.count, head_.k + keys.first * head_.k_stride,
              head_.k_stride, 1, floats(q_), kBestStrip, nullptr, floats(scores), kBestStrip});
    if (const Grid grid = head_.score_grid) {
      const float scale = head_.scale;
      for (int v = 0; v < vectors_; ++v)
        for (int64_t key = 0; key < keys.count; ++key)
          scores[key][v] = grid.rounded(scores[key][v]) * scale;
    }
    for (int i = 0; i < head_.mask_count; ++i)
      if (active_masks >> i & 1) apply_mask(head_.masks[i], keys, scores);
  }

  void add_values(Range keys, Line* weights) {
    multiply({head_.value_size, keys.count, queries_.count, head_.v + keys.first * head_.v_stride,
              1, head_.v_stride, floats(weights), kBestStrip, started_ ? floats(out_) : nullptr,
              floats(out_), kBestStrip});
    started_ = true;
  }

  void apply_mask(const Mask mask, Range keys, Line* scores) {
    const auto with = [&](auto values) {
      for (int v = 0; v < vectors_; ++v) {
        const Ints lane = lane_numbers(EachLane());
        Ints ahead = lead(mask, queries_.first + v * kLanes, keys.first) - lane;
        for (int64_t key = 0; key < keys.count; ++key, ahead += 1)
          scores[key][v] = apply(mask, scores[key][v], values(key, v), ahead > 0);
      }
    };
    if (!mask.values) return with([](int64_t, int) { return splat(1); });
    with_values(mask, queries_.first, keys.first, [&](auto* values) {
      if (mask.query_stride == 0)
        return with([&](int64_t key, int) { return splat(values[key * mask.key_stride]); });
      Line tile[kTileKeys];
      load_transposed(values, mask.query_stride, mask.key_stride, queries_.count, keys.count, 1,
                      tile);
      with([&](int64_t key, int v) { return tile[key][v]; });
    });
  }

  // Turns scores into weights, and scales what was summed before to the new peak.
  void exponentiate(int v, Range keys, Line* scores) {
    Vec peak = peak_[v], other = peak;  // two chains, to hide the latency
    for (int64_t key = 0; key < keys.count; key += 2) {
      peak = max(scores[key][v], peak);
      other = max(scores[least(key + 1, keys.count - 1)][v], other);
    }
    peak = max(peak, other);
    const Vec baseline = baseline_of(peak), shrink = decay(peak_[v] - baseline);
    Vec total{};
#pragma GCC unroll 2
    for (int64_t key = 0; key < keys.count; ++key)
      total += scores[key][v] = decay(scores[key][v] - baseline);
    peak_[v] = peak;
    total_[v] = total_[v] * shrink + total;
    if (started_)
      for (int64_t i = 0, size = head_.value_size; i < size; ++i) out_[i][v] *= shrink;
  }

  const Head& head_;
  const Range queries_;
  const int vectors_;
  bool started_ = false;
  int64_t absorbed_ = 0, weighed_ = 0;
  Line peak_, total_, q_[kMaxHeadSize], out_[kMaxHeadSize];
  Line tile_peaks_[kKeptTiles + 1],
      tiles_[kKeptTiles + 1][kTileKeys];  // the last is for all others
};

}  // namespace

void attend_block(const Head& head, Range queries) {
  BlockSoftmax softmax(head, queries);
  sweep_keys(head, queries, kTileKeys, softmax);
}

}  // namespace fuseline::cpu::FUSELINE_ISA

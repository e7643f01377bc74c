// Rounds rows as a quantised file asks. The integers are given, so the runs have to suit them.
#include "cpu/kernels/bytes/rows.h"

namespace fuseline::cpu::FUSELINE_ISA::bytes {
namespace {

// Splits each block into the longest runs whose sums are sure to fit.
class RunPlanner {
 public:
  RunPlanner(RowTile& tile, Limits limits) : tile_(tile), limits_(limits) {
    for (block_ = 0; block_ < tile.blocks; ++block_) {
      measure();
      split(1, kSteps);
    }
  }

 private:
  FUSELINE_INLINE void measure() {
    using Bytes [[gnu::vector_size(4 * kLanes)]] = int8_t;
#pragma GCC unroll 4
    for (int v = 0; v < kQuarter; ++v) {
      Vec steps[kLanes];
#pragma GCC unroll 16
      for (int row = 0; row < kLanes; ++row)
        steps[row] =
            row < tile_.rows ? Vec(load_ints(tile_.bytes(block_, row) + v * sizeof(Ints))) : Vec{};
      transpose(steps);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        const Bytes terms = Bytes(steps[i]);
        const Ints magnitudes = Ints(terms < 0 ? -terms : terms);
        sums_[kSteps + v * kLanes + i] = dot_pairs(0x01010101 + Ints{}, Ints(terms));
        squares_[kSteps + v * kLanes + i] = dot_pairs(magnitudes, magnitudes);
      }
    }
#pragma GCC unroll 16
    for (int node = kSteps - 1; node > 0; --node) {
      sums_[node] = sums_[2 * node] + sums_[2 * node + 1];
      const UnsignedShorts first = squares_[2 * node], second = squares_[2 * node + 1];
      const UnsignedShorts room = ~first;  // the sum stops at 65,535, which no limit admits
      squares_[node] = first + (second < room ? second : room);
    }
  }

  void split(int node, int steps) {
    if (steps > 1) {
      const Ints limit = splat_bytes(limits_.squares + 4 * (block_ * kSteps + node));
      if (any(Ints(squares_[node] > UnsignedShorts(limit)))) {
        split(2 * node, steps / 2);
        return split(2 * node + 1, steps / 2);
      }
    }
    Run& run = tile_.runs()[tile_.run_count++];
    run.offset = block_ * RowTile::kBlockBytes + 4 * (node * steps - kSteps);
    run.steps = steps;
    const UnsignedShorts starts = sums_[node] * uint16_t(-limits_.centre);
    __builtin_memcpy(run.starts, &starts, least(sizeof run.starts, sizeof starts));
    for (uint32_t& factors : run.factors) factors = 0x10001;
  }

  RowTile& tile_;
  const Limits limits_;
  int block_;
  // Trees like those of `Limits`, with single steps as their leaves. Each lane is a row.
  UnsignedShorts sums_[2 * kSteps], squares_[2 * kSteps];
};

// Moves the steps that could saturate to the tile's outliers, and returns the sum of their terms.
FUSELINE_INLINE int32_t take_outliers(Vec (&terms)[4], int row, int first_step, RowTile& tile) {
  const auto size = [&](int i) { return abs(terms[i] - kRounder); };
  const Ints large = max(size(0) + size(1), size(2) + size(3)) > kLargest;
  if (!any(large)) return 0;
  Ints integers[4];
  for (int i = 0; i < 4; ++i) {
    integers[i] = Ints(terms[i]) - Ints(splat(kRounder));
    terms[i] = large ? splat(kRounder) : terms[i];
  }
  int32_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!large[lane]) continue;
    const auto term = [&](int i) { return int16_t(integers[i][lane]); };
    tile.outliers()[tile.outlier_count++] = {
        uint16_t(row), uint16_t(first_step + lane), {term(0), term(2)}, {term(1), term(3)}};
    total += term(0) + term(1) + term(2) + term(3);
  }
  return total;
}

}  // namespace

void round_to_grid(FloatRows x, Grid grid, Limits limits, RowTile& tile) {
  // Runs need small integers. Otherwise they are moved into the range of a signed byte.
  tile.shift = kSumsPairs ? 0 : int32_t(grid.lowest) + 128;
  const Vec lowest = splat(grid.lowest), highest = splat(grid.highest), shift = splat(tile.shift);
  for (int row = 0; row < tile.rows; ++row) {
    Ints nan{};
    int32_t outliers = 0;
    for (int block = 0; block < tile.blocks; ++block) {
      Block values;
      load_block(x[row], x.depth, block, values);
#pragma GCC unroll 4
      for (int v = 0; v < kQuarter; ++v) {
        Vec terms[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          const Vec steps = values[i * kQuarter + v] / grid.scale;
          nan |= steps != steps;
          terms[i] = min(max(steps, lowest), highest) + kRounder;
          if constexpr (!kSumsPairs) terms[i] -= shift;
        }
        if constexpr (kSumsPairs)
          outliers += take_outliers(terms, row, block * kSteps + v * kLanes, tile);
        store_steps(tile.bytes(block, row) + v * sizeof(Ints), terms);
      }
    }
    tile.scales[row] = any(nan) ? __builtin_nanf("") : grid.scale;
    if constexpr (kSumsPairs) {
      tile.sums[row] = sum_bytes(tile, row) + outliers;
      tile.starts[row] = -limits.centre * outliers;
    }
  }
  if constexpr (kSumsPairs)
    RunPlanner(tile, limits);
  else
    finish_without_runs(tile, limits);
}

}  // namespace fuseline::cpu::FUSELINE_ISA::bytes

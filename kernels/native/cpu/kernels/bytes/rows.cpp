#include "cpu/kernels/bytes/rows.h"

#include "cpu/kernels/activations.h"

namespace fuseline::cpu::FUSELINE_ISA::bytes {
namespace {

constexpr int kMaxBlocks = kMaxDepth / kBlock;
// The vectors of floats in a block, and in a quarter of it, which has one term of each step.
constexpr int kVectors = kBlock / kLanes, kQuarter = kVectors / 4;

using Block = Vec[kVectors];
using Factors = uint32_t[kMaxBlocks][kRowsPerTile];

FUSELINE_INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(__m256i(mask));
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

FUSELINE_INLINE void load_block(const float* row, int64_t depth, int64_t block, Block& values) {
  const float* from = row + block * kBlock;
  float padded[kBlock];
  if (const int64_t left = depth - block * kBlock; left < kBlock) {
    for (int i = 0; i < kBlock; ++i) padded[i] = i < left ? from[i] : 0;
    from = padded;
  }
#pragma GCC unroll 16
  for (int v = 0; v < kVectors; ++v) values[v] = load(from + v * kLanes);
}

// `terms` are kRounder plus integers from -128 to 127, which leaves those in their low bytes.
FUSELINE_INLINE void store_steps(char* to, const Vec (&terms)[4]) {
  const Bits low = (Bits(terms[0]) & 0xff) | Bits(terms[1]) << 8;
  const Bits high = (Bits(terms[2]) & 0xff) | Bits(terms[3]) << 8;
  const Bits steps = (low & 0xffff) | high << 16;
  __builtin_memcpy(to, &steps, sizeof steps);
}

int32_t sum_bytes(RowTile& tile, int row) {
  const Ints ones = 0x01010101 + Ints{};
  Ints sums{};
  for (int block = 0; block < tile.blocks; ++block)
    for (int v = 0; v < kQuarter; ++v)
      sums = dot_bytes(sums, ones, load_ints(tile.bytes(block, row) + v * sizeof(Ints)));
  return int32_t(sum(__builtin_convertvector(sums, Vec)));  // below 2^24, so this is exact
}

// Splits each block into the longest runs whose sums are sure to fit.
class RunPlanner {
 public:
  RunPlanner(RowTile& tile, Limits limits, const Factors* factors)
      : tile_(tile), limits_(limits), factors_(factors) {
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
    for (int row = 0; row < kRowsPerTile; ++row)
      run.factors[row] = factors_ && row < tile_.rows ? (*factors_)[block_][row] : 0x10001;
  }

  RowTile& tile_;
  const Limits limits_;
  const Factors* factors_;  // null for ones
  int block_;
  // Trees like those of `Limits`, with single steps as their leaves. Each lane is a row.
  UnsignedShorts sums_[2 * kSteps], squares_[2 * kSteps];
};

// Without runs, the products are summed about this value, and `starts` moves them to the centre.
constexpr int32_t kDotCentre = kDotIsSigned ? 128 : 0;

void finish_without_runs(RowTile& tile, Limits limits) {
  for (int row = 0; row < tile.rows; ++row) {
    tile.sums[row] = sum_bytes(tile, row);
    tile.starts[row] = tile.sums[row] * (kDotCentre - limits.centre);
  }
}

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

// The signs of `rotation` in hadamard.py, with its factor.
struct Signs {
  float of[kBlock];

  constexpr Signs() : of() {
    for (int i = 0; i < kBlock; ++i) of[i] = __builtin_parity(i & (i >> 3)) ? -0.125f : 0.125f;
  }
};
constexpr Signs kSigns;

// The fast Walsh-Hadamard transform: first within each vector, then between them.
template <int distance = 1>
FUSELINE_INLINE void transform(Block& values) {
#pragma GCC unroll 16
  for (int v = 0; v < kVectors; ++v) {
    if constexpr (distance < kLanes) {
      const Vec signs = (lane_numbers(EachLane()) & distance) != 0 ? splat(-1) : splat(1);
      values[v] = values[v] * signs + exchange<distance>(values[v], EachLane());
    } else if (constexpr int apart = distance / kLanes; !(v & apart)) {
      const Vec a = values[v], b = values[v | apart];
      values[v] = a + b, values[v | apart] = a - b;
    }
  }
  if constexpr (2 * distance < kBlock) transform<2 * distance>(values);
}

// Returns the largest magnitude, or NaN if a value is not finite.
float rotate(const float* row, int64_t depth, int blocks, Block* rotated) {
  Vec peak = splat(0x1p-100f), poison{};  // so that 1 / peak is finite
  for (int block = 0; block < blocks; ++block) {
    Block values;
    load_block(row, depth, block, values);
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) values[v] *= load(kSigns.of + v * kLanes);
    transform(values);
    Vec largest{};
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) largest = max(largest, abs(rotated[block][v] = values[v]));
    peak = max(peak, largest);
    poison += values[0] * 0;  // the rotation has spread it over the block
  }
  return max(peak) + sum(poison);
}

// The finest step for each half of each block that lets it be one run, as a share of the peak.
// Returns their sum.
float finest_steps(const Block* rotated, int blocks, float peak, const float* norms, float* steps) {
  const float inverse = 1 / peak;
  float total = 0;
  for (int half = 0; half < 2 * blocks; ++half) {
    const Vec* values = rotated[half / 2] + half % 2 * 2 * kQuarter;
    Vec squares{}, pairs{};
#pragma GCC unroll 4
    for (int v = 0; v < kQuarter; ++v) {
      const Vec a = values[v] * inverse, b = values[kQuarter + v] * inverse;
      squares += a * a + b * b;
      pairs = max(pairs, abs(a) + abs(b));
    }
    // Rounding may add one to a pair.
    const Vec by_pairs = pairs * (1.f / (kLargest - 1));
    total += steps[half] = max(max(by_pairs, splat(__builtin_sqrtf(sum(squares)) * norms[half])));
  }
  return total;
}

// One over the norm that each half of each block may have before it is rounded.
void inverse_norms(Limits limits, int blocks, float* norms) {
  constexpr float kMargin = 1.2f;  // four deviations of what rounding adds; more splits the run
  for (int half = 0; half < 2 * blocks; ++half) {
    uint16_t squares;
    __builtin_memcpy(&squares, limits.squares + 4 * (half / 2 * kSteps + 1) + half % 2 * 2, 2);
    norms[half] = 1 / (__builtin_sqrtf(squares) - kMargin);
  }
}

FUSELINE_INLINE void round_block(const Block& values, float first, float second, char* to) {
#pragma GCC unroll 4
  for (int v = 0; v < kQuarter; ++v) {
    const auto term = [&](int i, float factor) {
      return values[i * kQuarter + v] * factor + kRounder;
    };
    store_steps(to + v * sizeof(Ints),
                {term(0, first), term(1, first), term(2, second), term(3, second)});
  }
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
    RunPlanner(tile, limits, nullptr);
  else
    finish_without_runs(tile, limits);
}

void rotate_and_round(FloatRows x, Limits limits, RowTile& tile) {
  Block rotated[kMaxBlocks];
  if constexpr (!kSumsPairs) {
    for (int row = 0; row < tile.rows; ++row) {
      const float peak = rotate(x[row], x.depth, tile.blocks, rotated);
      tile.scales[row] = peak / kLargest;
      for (int block = 0; block < tile.blocks; ++block)
        round_block(rotated[block], kLargest / peak, kLargest / peak, tile.bytes(block, row));
    }
    return finish_without_runs(tile, limits);
  }

  // Widening a run multiplies it by a short at no cost, so each half of a block gets a step of its
  // own: that many units. A row's factors add up to less than 2^15, so its sums fit 32 bits. The
  // weights' zero points are all at the centre, so the rows' own sums are not needed.
  Factors factors;
  float norms[2 * kMaxBlocks], steps[2 * kMaxBlocks];
  inverse_norms(limits, tile.blocks, norms);
  for (int row = 0; row < tile.rows; ++row) {
    const float peak = rotate(x[row], x.depth, tile.blocks, rotated);
    const float total = finest_steps(rotated, tile.blocks, peak, norms, steps);
    const bool usable = total > 0 && peak < kInfinity;  // not if the row is zeros, or not finite
    const float units = usable ? (INT16_MAX - 2 * kMaxBlocks - 8) / total : 0;
    const float inverse = units / peak;
    tile.scales[row] = usable ? peak / units : peak * 0;
    for (int block = 0; block < tile.blocks; ++block) {
      const auto factor = [&](int half) {
        return usable ? int32_t(steps[2 * block + half] * units) + 1 : 1;
      };
      const int32_t first = factor(0), second = factor(1);
      factors[block][row] = first | second << 16;
      round_block(rotated[block], inverse / first, inverse / second, tile.bytes(block, row));
    }
  }
  RunPlanner(tile, limits, &factors);
}

}  // namespace fuseline::cpu::FUSELINE_ISA::bytes

// Rounds rows for `precision: int8`. The scales are ours to choose, so each block is one run.
#include "cpu/kernels/bytes/rows.h"
#include "cpu/kernels/functions.h"

namespace fuseline::cpu::FUSELINE_ISA::bytes {
namespace {

constexpr int kMaxBlocks = kMaxDepth / kBlock, kMaxHalves = 2 * kMaxBlocks;
constexpr float kLeastPeak = 0x1p-100f;  // so that its reciprocal is finite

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
  for (int v = 0; v < kBlockVectors; ++v) {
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

FUSELINE_INLINE void rotate(const float* row, int64_t depth, int blocks, Block* rotated) {
  for (int block = 0; block < blocks; ++block) {
    Block values;
    load_block(row, depth, block, values);
#pragma GCC unroll 16
    for (int v = 0; v < kBlockVectors; ++v) values[v] *= load(kSigns.of + v * kLanes);
    transform(values);
#pragma GCC unroll 16
    for (int v = 0; v < kBlockVectors; ++v) rotated[block][v] = values[v];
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

// With one scale for the row, which takes its largest magnitude to kLargest.
FUSELINE_INLINE void round_whole(const Block* rotated, RowTile& tile, int row) {
  const int blocks = tile.blocks;
  Vec peaks = splat(kLeastPeak), poison{};
  for (int block = 0; block < blocks; ++block) {
    Vec largest = abs(rotated[block][0]);
#pragma GCC unroll 16
    for (int v = 1; v < kBlockVectors; ++v) largest = max(largest, abs(rotated[block][v]));
    peaks = max(peaks, largest);
    poison += rotated[block][0] * 0;  // the rotation spreads what is not finite over its block
  }
  const float peak = max(peaks) + sum(poison);
  tile.scales[row] = peak / kLargest;
  for (int block = 0; block < blocks; ++block)
    round_block(rotated[block], kLargest / peak, kLargest / peak, tile.bytes(block, row));
}

// Lane i of the result combines all the lanes of `vector(first + i)`, for i below `count`. That
// takes three instructions for each vector, where reducing them one by one takes eight.
template <int kCount = kLanes, class Vector, class Combine, int... lane>
FUSELINE_INLINE Vec reduce_each(int first, int count, Vector vector, Combine combine,
                                std::integer_sequence<int, lane...> lanes) {
  if constexpr (kCount == 1) {
    return vector(first);
  } else {
    constexpr int side = kCount / 2;
    const Vec a = reduce_each<side>(first, count, vector, combine, lanes);
    const Vec b =
        count > side ? reduce_each<side>(first + side, count - side, vector, combine, lanes) : a;
    return combine(shuffle<(lane & side ? kLanes + lane - side : lane)...>(a, b),
                   shuffle<(lane & side ? kLanes + lane : lane + side)...>(a, b));
  }
}

// Combines `term(a, b)` over the pairs in each of the halves of blocks from `first` on, which are
// the result's lanes. Those past `halves` are zero.
template <class Term, class Combine>
FUSELINE_INLINE Vec over_halves(const Block* rotated, int first, int halves, Term term,
                                Combine combine) {
  const auto of_half = [&](int half) __attribute__((always_inline)) {
    const Vec* values = rotated[(first + half) / 2] + half % 2 * 2 * kQuarter;
    Vec result = term(values[0], values[kQuarter]);
#pragma GCC unroll 4
    for (int v = 1; v < kQuarter; ++v)
      result = combine(result, term(values[v], values[kQuarter + v]));
    return result;
  };
  const Vec results = reduce_each(0, halves - first, of_half, combine, EachLane());
  return first_lanes(halves - first) ? results : Vec{};
}

// One over the norm that each half of each block may have before it is rounded.
void find_inverse_norms(Limits limits, int halves, float* inverse_norms) {
  constexpr float kMargin = 2.84f;  // rounding 32 terms adds at most sqrt(32) / 2
  for (int half = 0; half < halves; ++half) {
    uint16_t squares;
    __builtin_memcpy(&squares, limits.squares + 4 * (half / 2 * kSteps + 1) + half % 2 * 2, 2);
    inverse_norms[half] = squares;
  }
  for (int half = 0; half < halves; half += kLanes)
    store(inverse_norms + half, 1 / (sqrt(load(inverse_norms + half, halves - half)) - kMargin));
}

// Widening a run multiplies it by a short at no cost, so each half of a block gets a step of its
// own: that many units. It is the finest that keeps the half's pairs and its norm within bounds.
// A row's factors add up to less than 2^15, so its sums fit 32 bits.
FUSELINE_INLINE void round_by_halves(const Block* rotated, const float* inverse_norms,
                                     RowTile& tile, int row) {
  const int blocks = tile.blocks, halves = 2 * blocks;
  float steps[kMaxHalves];
  Vec peaks = splat(kLeastPeak);
  for (int half = 0; half < halves; half += kLanes) {
    const Vec pairs = over_halves(
        rotated, half, halves, [](Vec a, Vec b) { return abs(a) + abs(b); },
        [](Vec a, Vec b) { return max(a, b); });
    store(steps + half, pairs);
    peaks = max(pairs, peaks);
  }

  // Steps are shares of the peak, so that no square overflows.
  const float peak = max(peaks), inverse = 1 / peak;
  Vec totals{};
  for (int half = 0; half < halves; half += kLanes) {
    const Vec squares = over_halves(
        rotated, half, halves,
        [&](Vec a, Vec b) { return (a * inverse) * (a * inverse) + (b * inverse) * (b * inverse); },
        [](Vec a, Vec b) { return a + b; });
    // Rounding may add one to a pair. A NaN among the squares is passed on.
    const Vec finest = max(load(steps + half) * inverse * (1.f / (kLargest - 1)),
                           sqrt(squares) * load(inverse_norms + half));
    store(steps + half, finest);
    totals += finest;
  }

  const float total = sum(totals);
  const bool usable = total > 0x1p-8f;  // not if the row is below kLeastPeak, or not finite
  const float units = usable ? (INT16_MAX - kMaxHalves - 8) / total : 0;
  tile.scales[row] = usable ? peak / units : total * 0;
  float multipliers[kMaxHalves];
  uint32_t factors[kMaxBlocks];
  for (int half = 0; half < halves; half += kLanes) {
    using Narrow [[gnu::vector_size(2 * kLanes)]] = int16_t;
    const Ints whole =
        __builtin_convertvector(usable ? load(steps + half) * units : Vec{}, Ints) + 1;
    const Narrow shorts = __builtin_convertvector(whole, Narrow);
    __builtin_memcpy(factors + half / 2, &shorts, sizeof shorts);
    store(multipliers + half, units * inverse / __builtin_convertvector(whole, Vec));
  }
  Run* const runs = tile.runs();
  for (int block = 0; block < blocks; ++block) {
    runs[block].factors[row] = factors[block];
    round_block(rotated[block], multipliers[2 * block], multipliers[2 * block + 1],
                tile.bytes(block, row));
  }
}

// The weights' zero points are all at the centre, so the rows' own sums are not needed.
void finish_runs(RowTile& tile, Limits limits) {
  const int blocks = tile.run_count = tile.blocks, last = tile.rows - 1;
  Run* const runs = tile.runs();
  for (int block = 0; block < blocks; ++block) {
    const auto of_row = [&](int row) __attribute__((always_inline)) {
      const char* bytes = tile.bytes(block, least(row, last));
      UnsignedShorts sums{};
#pragma GCC unroll 4
      for (int v = 0; v < kQuarter; ++v)
        sums += dot_pairs(0x01010101 + Ints{}, load_ints(bytes + v * sizeof(Ints)));
      return Vec(sums);
    };
    const auto add = [](Vec a, Vec b) { return Vec(UnsignedShorts(a) + UnsignedShorts(b)); };
    const UnsignedShorts starts =
        UnsignedShorts(reduce_each(0, kRowsPerTile, of_row, add, EachLane())) *
        uint16_t(-limits.centre);
    Run& run = runs[block];
    run.offset = block * RowTile::kBlockBytes, run.steps = kSteps;
    __builtin_memcpy(run.starts, &starts, least(sizeof run.starts, sizeof starts));
  }
}

}  // namespace

void rotate_and_round(FloatRows x, Limits limits, RowTile& tile) {
  Block rotated[kMaxBlocks];
  float inverse_norms[kMaxHalves];
  if constexpr (kSumsPairs) find_inverse_norms(limits, 2 * tile.blocks, inverse_norms);
  for (int row = 0; row < tile.rows; ++row) {
    rotate(x[row], x.depth, tile.blocks, rotated);
    if constexpr (kSumsPairs)
      round_by_halves(rotated, inverse_norms, tile, row);
    else
      round_whole(rotated, tile, row);
  }
  (kSumsPairs ? finish_runs : finish_without_runs)(tile, limits);
}

}  // namespace fuseline::cpu::FUSELINE_ISA::bytes

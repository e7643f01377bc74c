// Rounds rows of floats to a tile of bytes. The caller sets the tile's `rows` and `blocks`.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/bytes/layout.h"
#include "cpu/kernels/grid.h"

namespace fuseline::cpu::FUSELINE_ISA::bytes {

struct FloatRows {
  const float* data;
  int64_t stride, depth;

  const float* operator[](int64_t row) const { return data + row * stride; }
};

// Quantises with the scale and the range that the model prescribes.
void round_to_grid(FloatRows x, Grid grid, Limits limits, RowTile& tile);

// For `precision: int8`: after the rotation of hadamard.py, and with scales of each row's own.
void rotate_and_round(FloatRows x, Limits limits, RowTile& tile);

// The rest of this file is shared by those two functions.

// The vectors of floats in a block, and in a quarter of it, which has one term of each step.
constexpr int kBlockVectors = kBlock / kLanes, kQuarter = kBlockVectors / 4;
using Block = Vec[kBlockVectors];

FUSELINE_INLINE void load_block(const float* row, int64_t depth, int64_t block, Block& values) {
  const float* from = row + block * kBlock;
  const int64_t left = depth - block * kBlock;
  if (__builtin_expect(left >= kBlock, true)) {
#pragma GCC unroll 16
    for (int v = 0; v < kBlockVectors; ++v) {
      values[v] = load(from + v * kLanes);
      if (v * kLanes % 16 == 0)
        prefetch<kL1>(reinterpret_cast<uintptr_t>(from + v * kLanes) + 2048);
    }
  } else {
#pragma GCC unroll 16
    for (int v = 0; v < kBlockVectors; ++v)
      values[v] = v * kLanes < left ? load(from + v * kLanes, left - v * kLanes) : Vec{};
  }
}

// `terms` are kRounder plus integers from -128 to 127, which leaves those in their low bytes.
FUSELINE_INLINE void store_steps(char* to, const Vec (&terms)[4]) {
  const Bits low = (Bits(terms[0]) & 0xff) | Bits(terms[1]) << 8;
  const Bits high = (Bits(terms[2]) & 0xff) | Bits(terms[3]) << 8;
  const Bits steps = (low & 0xffff) | high << 16;
  __builtin_memcpy(to, &steps, sizeof steps);
}

inline int32_t sum_bytes(RowTile& tile, int row) {
  const Ints ones = 0x01010101 + Ints{};
  Ints sums{};
  for (int block = 0; block < tile.blocks; ++block)
    for (int v = 0; v < kQuarter; ++v)
      sums = dot_bytes(sums, ones, load_ints(tile.bytes(block, row) + v * sizeof(Ints)));
  return int32_t(sum(__builtin_convertvector(sums, Vec)));  // below 2^24, so this is exact
}

inline void finish_without_runs(RowTile& tile, Limits limits) {
  // The products are summed about this value, and `starts` moves them to the centre.
  constexpr int32_t kDotCentre = kDotIsSigned ? 128 : 0;
  for (int row = 0; row < tile.rows; ++row) {
    tile.sums[row] = sum_bytes(tile, row);
    tile.starts[row] = tile.sums[row] * (kDotCentre - limits.centre);
  }
}

}  // namespace fuseline::cpu::FUSELINE_ISA::bytes

// The matrix product behind the linear, attention and expert kernels.
#pragma once

#include "cpu/kernels/weight_formats.h"

namespace fuseline::cpu::FUSELINE_ISA {

// The widest product. It is three AVX-512 vectors, and divides the usual widths of transformers.
constexpr int kStrip = 48;

// The width that is fastest here. An AVX2 tile is three vectors wide, and reading half of each row
// of a wider strip cost it 10% on Zen 3.
constexpr int kBestStrip = kLanes == 8 ? 24 : kStrip;

// The rows that a tile of such a strip keeps in registers.
constexpr int kTileRows = kLanes == 16 ? 8 : kLanes == 8 ? 4 : 6;

// `count` parts of `size` items, of which the first `larger` have one more.
struct EvenSplit {
  int64_t count, size, larger;
};

// Tiles differ by one row or vector at most, since a small one would wait for its own sums.
constexpr EvenSplit split_evenly(int64_t items, int64_t largest) {
  const int64_t count = ceil_div(items, largest);
  return {count, items / count, items % count};
}

// c = start + a b + bias. Strides count elements. Only `a` may have any layout, since it is
// broadcast.
struct Product {
  int64_t rows, depth;
  int64_t columns;  // at most kStrip, and rounded up to whole vectors
  const float* a;
  int64_t a_row_stride, a_depth_stride;
  const void* b;
  int64_t b_stride;
  const float* start;  // rows of `b_stride`, or null for zeros; it may be `c`
  float* c;
  int64_t c_stride;
  // One row, or null. It goes in last, since a large one would round away each term.
  const float* bias = nullptr;
  // Memory that is fetched into the cache meanwhile, at an even pace.
  uintptr_t upcoming = 0;
  int64_t upcoming_bytes = 0;
  WeightFormat b_format = kFp32;  // narrow weights are widened in registers, anew for each tile
  // The rows that the result will end in, or null. They may be fetched ahead of the stores.
  const float* destination = nullptr;
  int64_t destination_stride = 0;
};

void multiply(const Product& product);

}  // namespace fuseline::cpu::FUSELINE_ISA

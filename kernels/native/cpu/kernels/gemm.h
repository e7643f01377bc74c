// The matrix product behind the linear, attention and expert kernels.
#pragma once

#include "cpu/kernels/simd.h"

namespace fuseline::cpu::FUSELINE_ISA {

// The widest product. It is three AVX-512 vectors, and divides the usual widths of transformers.
constexpr int kStrip = 48;

// The rows that one tile keeps in registers.
constexpr int kTileRows = kLanes == 16 ? 8 : 6;

// c = start + a b + bias. Strides count floats. Only `a` may have any layout, since it is
// broadcast.
struct Product {
  int64_t rows, depth;
  int64_t columns;  // at most kStrip, and rounded up to whole vectors
  const float* a;
  int64_t a_row_stride, a_depth_stride;
  const float* b;
  int64_t b_stride;
  const float* start;  // rows of kStrip, or null for zeros; it may be `c`
  float* c;
  int64_t c_stride;
  // One row, or null. It goes in last, since a large one would round away each term.
  const float* bias = nullptr;
  // Memory that is fetched into the cache meanwhile, at an even pace.
  uintptr_t upcoming = 0;
  int64_t upcoming_bytes = 0;
};

void multiply(const Product& product);

}  // namespace fuseline::cpu::FUSELINE_ISA

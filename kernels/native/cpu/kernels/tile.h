// A tile of a product's sums, which stays in registers from the first term to the last.
#pragma once

#include "cpu/kernels/gemm.h"

namespace fuseline::cpu::FUSELINE_ISA {

// Keeps the compiler from deriving pointers of its own, and running out of registers.
template <class T>
FUSELINE_INLINE void pin(T& value) {
  asm("" : "+r"(value));
}

template <int kRows, int kVectors>
struct Tile {
  Vec sums[kRows][kVectors];

  FUSELINE_INLINE void start(const Product& p, int64_t row, int64_t column) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 12
      for (int v = 0; v < kVectors; ++v)
        sums[r][v] = p.start ? load(p.start + (row + r) * p.b_stride + column + v * kLanes) : Vec{};
  }

  // Adds one term to each sum: row r of the tile gains `*a(r)` times the row of weights.
  template <WeightFormat kFormat, class A>
  FUSELINE_INLINE void accumulate(A a, const char* b) {
    Vec weights[kVectors];
#pragma GCC unroll 12
    for (int v = 0; v < kVectors; ++v) weights[v] = load_weights<kFormat>(b, v);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const float x = *reinterpret_cast<const float*>(a(r));
#pragma GCC unroll 12
      for (int v = 0; v < kVectors; ++v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
        // With all 16 registers in use, GCC would move the sums about and spill them.
        asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sums[r][v]) : "x"(splat(x)), "x"(weights[v]));
#else
        sums[r][v] += x * weights[v];
#endif
      }
    }
  }

  FUSELINE_INLINE void finish(const Product& p, int64_t row, int64_t column) {
    if (p.bias)
#pragma GCC unroll 12
      for (int v = 0; v < kVectors; ++v)
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) sums[r][v] += load(p.bias + column + v * kLanes);
    float* const c = p.c + row * p.c_stride + column;
    const int64_t c_stride = p.c_stride;
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 12
      for (int v = 0; v < kVectors; ++v) store(c + r * c_stride + v * kLanes, sums[r][v]);
  }
};

// Computes the product if gemm_unrolled.cpp has code for its strides, and says whether it did.
bool multiply_unrolled(const Product& product);

}  // namespace fuseline::cpu::FUSELINE_ISA

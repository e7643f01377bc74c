// `Grid` of problems/quantisation.py: the rounding of a QuantizeLinear and its DequantizeLinear.
#pragma once

#include "cpu/kernels/simd.h"

namespace fuseline::cpu::FUSELINE_ISA {

// Halves go to the even neighbour.
FUSELINE_INLINE Vec round(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_roundscale_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  const Bits sign = Bits(x) & 0x80000000;
  const Vec magnitude = Vec(Bits(x) ^ sign);
  return magnitude < 0x1p23f ? Vec(Bits((magnitude + 0x1p23f) - 0x1p23f) | sign) : x;
#endif
}

// The number of the grid's nearest value. It passes NaN on. A product with the reciprocal would
// round some values the other way.
FUSELINE_INLINE Vec grid_steps(Vec x, Vec scale, Vec lowest, Vec highest) {
  return min(highest, max(lowest, round(x / scale)));
}

struct Grid {
  float scale, lowest, highest;  // all 0 where there is no grid

  explicit operator bool() const { return scale != 0; }

  FUSELINE_INLINE Vec steps(Vec x) const {
    return grid_steps(x, splat(scale), splat(lowest), splat(highest));
  }
  FUSELINE_INLINE Vec rounded(Vec x) const { return steps(x) * scale; }
};

// What `grid_arguments` of cpu/grids.py writes.
inline Grid read_grid(CpuCall& call) {
  return call.absent() ? Grid{} : Grid{call.real(), call.real(), call.real()};
}

}  // namespace fuseline::cpu::FUSELINE_ISA

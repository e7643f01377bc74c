// The functions that epilogues and Softmax apply. All pass NaN on.
//
// Each polynomial here and in functions.h is a minimax fit; its comment gives the fit's own error.
#pragma once

#include "cpu/kernels/simd.h"

namespace fuseline::cpu::FUSELINE_ISA {

constexpr float kLog2E = 1.44269504f;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

// Coefficients from the constant upwards.
template <class... Higher>
FUSELINE_INLINE Vec polynomial(Vec x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0)
    return splat(lowest);
  else
    return polynomial(x, higher...) * x + lowest;
}

FUSELINE_INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffff); }

// 2 ^ (x * factor), for exponents up to 0. It gives 0 below 2^-100, so that what is multiplied by
// it does not become subnormal, which is slow.
FUSELINE_INLINE Vec decay(Vec x, float factor = kLog2E) {
  const Vec biased = x * factor + (kRounder + 127);
  const Vec fraction = x * factor - (biased - (kRounder + 127));
  const Vec power = polynomial(fraction, 1.f, 0.693147004f, 0.240222424f, 0.0555073358f,
                               0.00967151299f, 0.0013264725f);  // 9e-8
  return x < -100 / factor ? Vec{} : power * Vec(Bits(biased) << 23);
}

FUSELINE_INLINE Vec identity(Vec x) { return x; }

FUSELINE_INLINE Vec relu(Vec x) { return max(Vec{}, x); }

FUSELINE_INLINE Vec sigmoid(Vec x) {
  const Vec small = decay(-abs(x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

FUSELINE_INLINE Vec silu(Vec x) { return x * sigmoid(x); }

FUSELINE_INLINE Vec gelu(Vec x) {
  // log2 of the normal distribution's tail (2e-8, in the result). It keeps falling past the fit.
  const Vec tail =
      decay(polynomial(abs(x), -1.f, -1.151106f, -0.459198296f, -0.0525336117f, 0.00712686591f,
                       -0.000191704283f, -0.000161293487f, 3.37377387e-05f, -2.33494256e-06f),
            1);
  return x * (x < 0 ? tail : 1 - tail);
}

FUSELINE_INLINE Vec gelu_tanh(Vec x) {
  constexpr float kSlope = 1.59576912f;  // 2 sqrt(2 / pi)
  return x * sigmoid(x * polynomial(x * x, kSlope, kSlope * 0.044715f));
}

// In the order of `Activation` in problems/functions.py.
enum Activation { kIdentity, kRelu, kGelu, kGeluTanh, kSilu };

}  // namespace fuseline::cpu::FUSELINE_ISA

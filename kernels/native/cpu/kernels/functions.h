// The rest of problems/functions.py, accurate to a few ulp over all floats.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/grid.h"

namespace fuseline::cpu::FUSELINE_ISA {

constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // the first has few bits
constexpr float kHalfPi = 1.57079637f;

FUSELINE_INLINE Vec with_sign(Vec magnitude, Vec of) {
  return Vec(Bits(magnitude) | (Bits(of) & 0x80000000));
}

FUSELINE_INLINE Vec exp(Vec x) {
  x = min(splat(89), max(splat(-104), x));  // past these it is infinite, or zero
  const Vec biased = x * kLog2E + kRounder, whole = biased - kRounder;
  const Vec rest = x - whole * kLn2High - whole * kLn2Low;
  const Vec power = polynomial(rest, 1.f, 1.f, 0.49999994f, 0.166664317f, 0.0416680016f,
                               0.0083741555f, 0.00138436526f);  // 2e-9
  // The power of two goes in as two factors, because it may not be a normal float itself.
  const Ints exponent = Ints(Bits(biased) - Bits(splat(kRounder))), half = exponent >> 1;
  return power * Vec((Bits(half) + 127) << 23) * Vec((Bits(exponent - half) + 127) << 23);
}

FUSELINE_INLINE Vec log(Vec x) {
  const Ints subnormal = x < 0x1p-126f;
  const Bits bits = Bits(subnormal ? x * 0x1p24f : x);
  const Ints exponent = Ints(bits - Bits(splat(0.707106781f))) >> 23;
  const Vec mantissa = Vec(bits - (Bits(exponent) << 23));
  const Vec whole = __builtin_convertvector(exponent - (subnormal & 24), Vec);
  const Vec s = (mantissa - 1) / (mantissa + 1);  // log(mantissa) is 2 atanh(s)
  const Vec rest = s * polynomial(s * s, 2.f, 0.666667759f, 0.399775267f, 0.298721552f);  // 2e-9
  const Vec special = x == 0 ? splat(-kInfinity) : x < 0 ? splat(__builtin_nanf("")) : x;
  return ((x > 0) & (x < kInfinity)) ? whole * kLn2High + (whole * kLn2Low + rest) : special;
}

// Unlike the epilogues' sigmoid, it keeps its relative accuracy all along the lower tail.
FUSELINE_INLINE Vec exact_sigmoid(Vec x) {
  const Vec small = exp(-abs(x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

FUSELINE_INLINE Vec tanh(Vec x) {
  const Vec a = abs(x), small = decay(-a, 2 * kLog2E);
  const Vec near = a * polynomial(a * a, 1.f, -0.333332837f, 0.133314908f, -0.0537434965f,
                                  0.0206505824f, -0.00571704051f);  // 4e-9
  return with_sign(a < 0.625f ? near : (1 - small) / (1 + small), x);
}

FUSELINE_INLINE Vec erf(Vec x) {
  const Vec a = min(splat(4), abs(x));
  const Vec near = a * polynomial(a * a, 1.12837911f, -0.376126081f, 0.112828381f, -0.0267581549f,
                                  0.00471992791f);  // 2e-9
  const Vec log2_erfc =
      a * polynomial(a, -1.62800956f, -0.917674959f, -0.150697157f, 0.0317354724f, -0.00387918344f,
                     8.18056869e-05f, 2.69679022e-05f);  // 2e-8, in the result
  return with_sign(a < 0.5f ? near : 1 - decay(log2_erfc, 1), x);
}

FUSELINE_INLINE Vec atan(Vec x) {
  const Vec a = abs(x), t = a > 1 ? 1 / a : a;
  const Vec angle = t * polynomial(t * t, 1.f, -0.333331674f, 0.199941367f, -0.142142072f,
                                   0.106789336f, -0.0758056417f, 0.043553371f, -0.016581079f,
                                   0.00297456398f);  // 2e-8
  return with_sign(a > 1 ? kHalfPi - angle : angle, x);
}

// sin(x + quarters * pi / 2).
template <unsigned quarters>
FUSELINE_INLINE Vec wave(Vec x) {
  constexpr float kReach = 1e6f;  // of the reduction below
  const Vec biased = x * 0.636619747f + kRounder;
  // In doubles, with pi / 2 in two parts, so that the rest keeps its digits beside a zero.
  using Doubles [[gnu::vector_size(8 * kLanes)]] = double;
  const Doubles turns = __builtin_convertvector(biased - kRounder, Doubles);
  const Vec rest = __builtin_convertvector(
      __builtin_convertvector(x, Doubles) - turns * 0x1.921fb544p0 - turns * 6.077100506506192e-11,
      Vec);
  const Vec square = rest * rest;
  const Vec sine =
      rest * polynomial(square, 1.f, -0.166666538f, 0.00833212864f, -0.000195104469f);  // 4e-9
  const Vec cosine =
      polynomial(square, 1.f, -0.5f, 0.0416666195f, -0.00138866727f, 2.4381754e-05f);  // 6e-11
  const Bits quadrant = Bits(biased) + quarters;
  Vec result = Vec(Bits((quadrant & 1) != 0 ? cosine : sine) ^ ((quadrant & 2) << 30));
  if (max(max(abs(x), Vec{})) > kReach)
    for (int lane = 0; lane < kLanes; ++lane)
      if (__builtin_fabsf(x[lane]) > kReach)
        result[lane] = quarters ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
  return result;
}

FUSELINE_INLINE Vec floor(Vec x) {
  const Vec nearest = round(x);
  return nearest > x ? nearest - 1 : nearest;
}

// The compiler makes one instruction of this loop.
FUSELINE_INLINE Vec sqrt(Vec x) {
  float lanes[kLanes];
  store(lanes, x);
  for (float& lane : lanes) lane = __builtin_sqrtf(lane);
  return load(lanes);
}

FUSELINE_INLINE Vec pow(Vec x, Vec y) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_powf(x[lane], y[lane]);
  return x;
}

}  // namespace fuseline::cpu::FUSELINE_ISA

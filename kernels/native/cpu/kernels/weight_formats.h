// The types that weights are stored in, and how a vector of each becomes floats. That is exact.
#pragma once

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/kernels/simd.h"

namespace fuseline::cpu::FUSELINE_ISA {

// In the order of `WeightFormat` in problems/weight_formats.py.
enum WeightFormat { kFp32, kFp16, kBf16 };

constexpr int64_t weight_bytes(WeightFormat format) { return format == kFp32 ? 4 : 2; }

// Each lane takes 16 bits, as an unsigned integer.
FUSELINE_INLINE Bits load_halves(const char* from) {
  using Halves [[gnu::vector_size(2 * kLanes)]] = uint16_t;
  Halves halves;
  __builtin_memcpy(&halves, from, sizeof halves);
#if defined(__AVX512F__)
  return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(__m128i(halves)));
#elif defined(__aarch64__)
  return Bits(vmovl_u16(uint16x4_t(halves)));
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

FUSELINE_INLINE Vec load_fp16(const char* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#elif defined(__aarch64__)
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(reinterpret_cast<const uint8_t*>(from))));
#else
  constexpr uint32_t kRebias = (127 - 15) << 23;
  const Bits half = load_halves(from), exponent = half & 0x7c00;
  const Bits normal = ((half & 0x7fff) << 13) + kRebias;
  const Bits subnormal = Bits(__builtin_convertvector(Ints(half & 0x3ff), Vec) * 0x1p-24f);
  const Bits magnitude = exponent == 0 ? subnormal : exponent == 0x7c00 ? normal + kRebias : normal;
  return Vec(magnitude | (half & 0x8000) << 16);
#endif
}

// Vector number `v` of a row of weights.
template <WeightFormat kFormat>
FUSELINE_INLINE Vec load_weights(const char* row, int64_t v) {
  const char* from = row + v * kLanes * weight_bytes(kFormat);
  if constexpr (kFormat == kFp32)
    return load(reinterpret_cast<const float*>(from));
  else if constexpr (kFormat == kFp16)
    return load_fp16(from);
  else
    return Vec(load_halves(from) << 16);
}

}  // namespace fuseline::cpu::FUSELINE_ISA

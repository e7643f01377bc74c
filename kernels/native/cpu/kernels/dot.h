// Sums of products of small integers. Each lane of an `Ints` holds four bytes, or two shorts.
#pragma once

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/kernels/simd.h"

namespace fuseline::cpu::FUSELINE_ISA {

using Shorts [[gnu::vector_size(4 * kLanes)]] = int16_t;
using UnsignedShorts [[gnu::vector_size(4 * kLanes)]] = uint16_t;  // their sums may wrap

// x86 without VNNI multiplies bytes into 16-bit sums of pairs, which saturate.
#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
constexpr bool kSumsPairs = true;
#else
constexpr bool kSumsPairs = false;
#endif

// Arm multiplies signed bytes by signed ones, and the others unsigned bytes by signed ones.
#if defined(__aarch64__)
constexpr bool kDotIsSigned = true;
#else
constexpr bool kDotIsSigned = false;
#endif

FUSELINE_INLINE Ints load_ints(const void* from) {
  Ints v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

// The same four bytes in every lane.
FUSELINE_INLINE Ints splat_bytes(const void* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // On Zen 3 the broadcast of a float is only a load, and that of an integer takes a vector unit.
  return Ints(_mm256_broadcast_ss(static_cast<const float*>(from)));
#else
  int32_t bytes;
  __builtin_memcpy(&bytes, from, sizeof bytes);
  return bytes + Ints{};
#endif
}

// a0 b0 + a1 b1 for each pair of shorts.
FUSELINE_INLINE Ints dot_shorts(Ints a, Ints b) {
#if defined(__AVX512F__)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const auto low = [](Ints v) { return Ints(Bits(v) << 16) >> 16; };
  return low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

// The sum of each lane's two shorts.
FUSELINE_INLINE Ints add_shorts(Ints v) { return dot_shorts(v, 0x10001 + Ints{}); }

// The first, or the second, of each pair of bytes, as a short.
template <bool kSigned, int kWhich>
FUSELINE_INLINE Ints widen_bytes(Ints v) {
  const UnsignedShorts high = UnsignedShorts(v) << (kWhich ? 0 : 8);
  return kSigned ? Ints(Shorts(high) >> 8) : Ints(high >> 8);
}

// a0 b0 + a1 b1 for each pair of bytes, as a short; `a` is unsigned. Each sum must fit.
FUSELINE_INLINE UnsignedShorts dot_pairs(Ints a, Ints b) {
#if defined(__AVX512F__)
  return UnsignedShorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return UnsignedShorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#else
  return UnsignedShorts(widen_bytes<false, 0>(a)) * UnsignedShorts(widen_bytes<true, 0>(b)) +
         UnsignedShorts(widen_bytes<false, 1>(a)) * UnsignedShorts(widen_bytes<true, 1>(b));
#endif
}

// `sums` plus the four products of each lane's bytes. `b` is signed, and `a` as kDotIsSigned says.
// With kSumsPairs each pair's sum must fit a short. So an `a` from 0 to 127 is right everywhere.
FUSELINE_INLINE Ints dot_bytes(Ints sums, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
#elif defined(__AVX2__)
  return Ints(Bits(sums) + Bits(add_shorts(Ints(dot_pairs(a, b)))));
#elif defined(__ARM_FEATURE_DOTPROD)
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(a), int8x16_t(b)));
#elif defined(__aarch64__)
  const int16x8_t low = vmull_s8(vget_low_s8(int8x16_t(a)), vget_low_s8(int8x16_t(b)));
  const int16x8_t high = vmull_high_s8(int8x16_t(a), int8x16_t(b));
  return Ints(Bits(sums) + Bits(vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high))));
#else
  return Ints(Bits(sums) + Bits(dot_shorts(widen_bytes<false, 0>(a), widen_bytes<true, 0>(b))) +
              Bits(dot_shorts(widen_bytes<false, 1>(a), widen_bytes<true, 1>(b))));
#endif
}

}  // namespace fuseline::cpu::FUSELINE_ISA

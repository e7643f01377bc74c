// Vectors of the widest floats that the instruction set has, and how to move them.
#pragma once

#include <cstdint>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "cpu/call.h"

#define FUSELINE_INLINE [[gnu::always_inline]] inline

namespace fuseline::cpu::FUSELINE_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

constexpr int kLineBytes = 64;
constexpr float kInfinity = __builtin_inff();

using Vec [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Bits [[gnu::vector_size(4 * kLanes)]] = uint32_t;
using EachLane = std::make_integer_sequence<int, kLanes>;

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

FUSELINE_INLINE Vec splat(float x) { return x - Vec{}; }

// No load or store assumes an alignment: ORT promises little for weights that it maps from a file.
FUSELINE_INLINE Vec load(const float* from) {
  Vec v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

FUSELINE_INLINE void store(float* to, Vec v) {
  using Unaligned [[gnu::vector_size(4 * kLanes), gnu::aligned(4)]] = float;
  *reinterpret_cast<Unaligned*>(to) = v;
}

template <int... lane>
constexpr Ints lane_numbers(std::integer_sequence<int, lane...>) {
  return Ints{lane...};
}

// All ones in the first `count` lanes.
FUSELINE_INLINE Ints first_lanes(int64_t count) {
  return lane_numbers(EachLane()) < int32_t(least(count, kLanes));
}

// These two touch at most `count` floats. Lanes past them load as zero.
FUSELINE_INLINE Vec load(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, __m256i(first_lanes(count)));
#else
  Vec v{};
  for (int lane = 0; lane < count; ++lane) v[lane] = from[lane];
  return v;
#endif
}

FUSELINE_INLINE void store(float* to, Vec v, int64_t count) {
  if (count >= kLanes) return store(to, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#elif defined(__AVX2__)
  _mm256_maskstore_ps(to, __m256i(first_lanes(count)), v);
#else
  for (int lane = 0; lane < count; ++lane) to[lane] = v[lane];
#endif
}

// Like `load`, from every `stride`th float or byte.
template <class T>
FUSELINE_INLINE Vec gather(const T* from, int64_t stride, int64_t count) {
  if constexpr (sizeof(T) == sizeof(float)) {
    if (stride == 1) return load(from, count);
  } else if (stride == 1 && count >= kLanes) {
#if defined(__AVX512F__)
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    return __builtin_convertvector(Ints(_mm512_maskz_cvtepu8_epi32(0xffff, bytes)), Vec);
#elif defined(__AVX2__)
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
    return __builtin_convertvector(Ints(_mm256_cvtepu8_epi32(bytes)), Vec);
#endif
  }
  float lanes[kLanes] = {};
  for (int lane = 0; lane < least(count, kLanes); ++lane) lanes[lane] = from[lane * stride];
  return load(lanes);
}

// If either is NaN, these two give `b`.
FUSELINE_INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

FUSELINE_INLINE Vec min(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

// Lanes are numbered through `a`, then `b`.
template <int... lane>
FUSELINE_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, lane...);
#else
  return __builtin_shuffle(a, b, Ints{lane...});
#endif
}

// Lane i takes lane i ^ distance.
template <int distance, int... lane>
FUSELINE_INLINE Vec exchange(Vec v, std::integer_sequence<int, lane...>) {
  return shuffle<(lane ^ distance)...>(v, v);
}

template <int distance = kLanes / 2, class Combine>
FUSELINE_INLINE float reduce(Vec v, Combine combine) {
  v = combine(v, exchange<distance>(v, EachLane()));
  if constexpr (distance == 1)
    return v[0];
  else
    return reduce<distance / 2>(v, combine);
}

FUSELINE_INLINE float sum(Vec v) {
  return reduce(v, [](Vec a, Vec b) { return a + b; });
}
FUSELINE_INLINE float max(Vec v) {
  return reduce(v, [](Vec a, Vec b) { return max(a, b); });
}
FUSELINE_INLINE float min(Vec v) { return -max(-v); }

// Swaps the two off-diagonal quarters of each square of side 2 * side, for ever smaller squares.
template <int side, int... lane>
FUSELINE_INLINE void transpose(Vec (&rows)[kLanes], std::integer_sequence<int, lane...> lanes) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & side) continue;
    const Vec a = rows[i], b = rows[i | side];
    rows[i] = shuffle<(lane & side ? kLanes + lane - side : lane)...>(a, b);
    rows[i | side] = shuffle<(lane & side ? kLanes + lane : lane + side)...>(a, b);
  }
  if constexpr (side > 1) transpose<side / 2>(rows, lanes);
}

FUSELINE_INLINE void transpose(Vec (&rows)[kLanes]) { transpose<kLanes / 2>(rows, EachLane()); }

enum Cache { kL2 = 2, kL1 = 3 };

// A hint, so the address need not be valid.
template <Cache cache = kL2>
FUSELINE_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, cache);
}

}  // namespace fuseline::cpu::FUSELINE_ISA

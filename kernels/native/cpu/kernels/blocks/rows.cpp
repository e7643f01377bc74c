#include "cpu/kernels/blocks/rows.h"

#include "cpu/kernels/activations.h"
#include "cpu/kernels/grid.h"

namespace fuseline::cpu::FUSELINE_ISA::blocks {
namespace {

constexpr float kLargest = 127;
constexpr int kRunVectors = kLongRun / kLanes;

int32_t start_of(int32_t sum, int64_t bits) {
  // The first of a lane's two shorts takes it all. Its true sum is then at most 32 * 8 * 127.
  if (kSumsPairs) return uint16_t(-8 * sum);
  return bits == 4 ? -8 * sum : kDotIsSigned ? 0 : -128 * sum;
}

// NaN counts as the largest.
FUSELINE_INLINE float largest_magnitude(const float* x, int64_t count) {
  const auto larger = [](Vec a, Vec b) { return Vec(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); };
  Vec largest = abs(load(x, count));
  for (int64_t i = kLanes; i < count; i += kLanes)
    largest = larger(largest, abs(load(x + i, count - i)));
  return reduce(largest, larger);
}

FUSELINE_INLINE void store_bytes(int8_t* to, const Ints (&terms)[kRunVectors]) {
#if defined(__AVX512F__)
  for (int v = 0; v < kRunVectors; ++v)
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to) + v,
                     _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(terms[v])));
#elif defined(__AVX2__)
  const auto shorts = [&](int v) {
    return _mm256_packs_epi32(__m256i(terms[v]), __m256i(terms[v + 1]));
  };
  const __m256i quads = _mm256_packs_epi16(shorts(0), shorts(2));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm256_permutevar8x32_epi32(quads, __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
#else
  using Bytes [[gnu::vector_size(kLanes)]] = int8_t;
#pragma GCC unroll 8
  for (int v = 0; v < kRunVectors; ++v) {
    const Bytes bytes = __builtin_convertvector(terms[v], Bytes);
    __builtin_memcpy(to + v * kLanes, &bytes, sizeof bytes);
  }
#endif
}

// Rounds the first `count` values, and pads the run with zeros.
FUSELINE_INLINE void round_run(const float* x, int64_t count, float inverse, int64_t bits,
                               RowRun& run) {
  Ints terms[kRunVectors], total{};
#pragma GCC unroll 8
  for (int v = 0; v < kRunVectors; ++v) {
    const int64_t left = count - v * kLanes;
    const Vec values = left > 0 ? load(x + v * kLanes, left) : Vec{};
    // Adding kRounder gives the integer's bits, and is defined for NaN, which a conversion is not.
    terms[v] = Ints(Bits(round(values * inverse) + kRounder) - Bits(splat(kRounder)));
    total = Ints(Bits(total) + Bits(terms[v]));
  }
  store_bytes(run.terms, terms);
  const auto add = [](Vec a, Vec b) { return Vec(Bits(a) + Bits(b)); };
  const int16_t sum = Ints(Vec{reduce(Vec(total), add)})[0];
  run.sum = sum, run.start = start_of(sum, bits);
}

// Rounds up to kLanes blocks. Their scales are found first, so that no block waits for its own.
// Returns the place of the next run.
template <bool kOneWholeRun>
RowRun* round_blocks(const float* x, int64_t count, const Layout& layout, RowRun* run,
                     int64_t stride) {
  const int64_t block = kOneWholeRun ? kLongRun : layout.block, bits = layout.bits;
  const auto length = [&](int64_t i) {
    return kOneWholeRun ? kLongRun : least(block, count - i * block);
  };
  float magnitudes[kLanes] = {}, inverses[kLanes], scales[kLanes];
  for (int64_t i = 0; i * block < count; ++i)
    magnitudes[i] = largest_magnitude(x + i * block, length(i));
  const Vec largest = load(magnitudes);
  store(inverses, largest > 0x1p-120f ? kLargest / largest : Vec{});  // they must be finite
  store(scales, largest < kInfinity ? largest / kLargest : splat(__builtin_nanf("")));
  for (int64_t i = 0; i * block < count; ++i)
    for (int64_t at = 0; at < length(i); at += kLongRun) {
      round_run(x + i * block + at, length(i) - at, inverses[i], bits, *run);
      run->scale = scales[i];
      run += stride;
    }
  return run;
}

}  // namespace

void round_row(const float* x, const Layout& layout, RowRun* runs, int64_t stride) {
  const bool usual = layout.block == kLongRun && layout.depth % kLongRun == 0;
  const auto round_some = usual ? round_blocks<true> : round_blocks<false>;
  for (int64_t first = 0, step = kLanes * layout.block; first < layout.depth; first += step)
    runs = round_some(x + first, least(step, layout.depth - first), layout, runs, stride);
}

}  // namespace fuseline::cpu::FUSELINE_ISA::blocks

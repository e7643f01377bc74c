// Lets the VNNI kernels run on a processor without VNNI. `other_build.sh vnni` puts this before
// every source, and defines one of the two PLAIN macros in place of the compiler's VNNI flag.
// Only the dot product changes, so AVX-512 VNNI still needs a processor with AVX-512.
#pragma once

#if defined(PLAIN_AVX512VNNI) || defined(PLAIN_AVXVNNI)
#include <immintrin.h>

#include <cstdint>

// vpdpbusd: each lane gains four products of unsigned and signed bytes. The sum wraps.
template <class Vector>
static inline Vector plain_dpbusd(Vector sums, Vector a, Vector b) {
  using Unsigned [[gnu::vector_size(sizeof(Vector))]] = uint32_t;
  using Signed [[gnu::vector_size(sizeof(Vector))]] = int32_t;
  Unsigned total = Unsigned(sums);
  for (int shift = 0; shift < 32; shift += 8)
    total += (Unsigned(a) << shift >> 24) * Unsigned(Signed(Unsigned(b) << shift) >> 24);
  return Vector(total);
}

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 plain_dpbusd
#define _mm512_dpbusd_epi32 plain_dpbusd
#if defined(PLAIN_AVX512VNNI)
#define __AVX512VNNI__ 1
#else
#define __AVXVNNI__ 1
#endif

#else
// The launcher is told that the processor has both.
#include <cpuid.h>

#define __builtin_cpu_supports(name) \
  (__builtin_strcmp(name, "avx512vnni") == 0 || __builtin_cpu_supports(name))
#define __get_cpuid_count(leaf, subleaf, eax, ebx, ecx, edx) \
  (__get_cpuid_count(leaf, subleaf, eax, ebx, ecx, edx), *(eax) |= bit_AVXVNNI)
#endif

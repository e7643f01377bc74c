// The two sides of an 8-bit product: weights as cpu/byte_packing.py lays them out, and rows as they
// are rounded at run time. The weights are unsigned bytes, and the rows signed ones.
//
// The depth is padded to blocks of 64. A block is 16 steps, and a step is the four terms that one
// lane multiplies at once: step s has the terms s, 16 + s, 32 + s and 48 + s.
//
// With kSumsPairs, the two pairs of a step are summed in 16 bits each, for a run of several steps.
// That takes half the multiplications of widening after each step. The additions may wrap, so a
// run is exact if no pair saturates and the true sums fit. The first holds if a row's pair has
// magnitudes that add up to at most 127. The second holds if the norms of the row's terms and the
// column's have a product of at most 32,767 (Cauchy-Schwarz).
#pragma once

#include "cpu/kernels/dot.h"

namespace fuseline::cpu::FUSELINE_ISA::bytes {

constexpr int kBlock = 64, kSteps = 16;
constexpr int kMaxDepth = 32768;  // deeper sums could overflow 32 bits
constexpr int kLargest = 127;     // of a row's bytes, and with kSumsPairs of its pairs
constexpr int kStripColumns = 16, kStepBytes = 4 * kStripColumns;
constexpr int kRowsPerTile = 6;

// Whether any bit is set.
FUSELINE_INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return !_mm256_testz_si256(__m256i(mask), __m256i(mask));
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

// A matrix is a sequence of strips. Each is this header, then the steps of its columns.
struct StripHeader {
  float scales[kStripColumns], biases[kStripColumns];
  int32_t zero_points[kStripColumns];
  int32_t sums[kStripColumns];  // of each column, less its zero point
};

constexpr int64_t strip_bytes(int64_t blocks) {
  return sizeof(StripHeader) + blocks * kSteps * kStepBytes;
}

// What rounding the rows needs to know of the matrices that they will meet.
struct Limits {
  int32_t centre;  // the weights' sums are taken about this value
  // For each block, a binary tree of its runs: entry 1 is all 16 steps, entries 2 and 3 are the
  // halves, and so on down to two steps. Each has the greatest sums of squares that a row's first
  // and second pairs may have, in 16 bits each.
  const char* squares;
};

struct Run {
  int32_t offset;  // of its first step, in the tile's bytes
  int32_t steps;
  // For each row, two shorts: what the sums start from, and what they are multiplied by at the end.
  uint32_t starts[kRowsPerTile], factors[kRowsPerTile];
};

// A step of one row that is too large for a run, where it is zero.
struct Outlier {
  uint16_t row, step;
  int16_t even[2], odd[2];  // its terms 0 and 2, and 1 and 3
};

// Up to kRowsPerTile rounded rows. A row is its scale times (its integers + shift).
struct RowTile {
  int32_t rows, blocks, shift;
  int32_t run_count, outlier_count;
  float scales[kRowsPerTile];
  int32_t sums[kRowsPerTile];
  int32_t starts[kRowsPerTile];  // for the 32-bit sums, so that they too are about the centre

  // Its arrays follow it, with room for the worst case.
  static constexpr int64_t kHeaderBytes = 2 * kLineBytes, kBlockBytes = kRowsPerTile * kBlock;
  static constexpr int64_t size(int64_t blocks) {
    return kHeaderBytes +
           blocks * (kBlockBytes + kSteps * (sizeof(Run) + kRowsPerTile * sizeof(Outlier)));
  }
  char* bytes(int64_t block = 0, int64_t row = 0) {
    return reinterpret_cast<char*>(this) + kHeaderBytes + block * kBlockBytes + row * kBlock;
  }
  Run* runs() { return reinterpret_cast<Run*>(bytes(blocks)); }
  Outlier* outliers() { return reinterpret_cast<Outlier*>(runs() + blocks * kSteps); }
};
static_assert(sizeof(RowTile) <= RowTile::kHeaderBytes);

}  // namespace fuseline::cpu::FUSELINE_ISA::bytes

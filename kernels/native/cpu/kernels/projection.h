// Rows times packed weights, with an epilogue: the unit of work of the linear and expert kernels.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/gemm.h"

namespace fuseline::cpu::FUSELINE_ISA {

// Weights are packed alike for all instruction sets (see cpu/packing.py): strips of kStrip columns,
// one after another, each a row of biases and then `depth` rows. The last strip is padded only to a
// multiple of kPadding. A gated projection has two matrices, whose strips alternate.
constexpr int kPadding = 16;

constexpr int64_t kMaxBlockRows = 256;

struct Projection {
  int64_t depth, width;
  const float* weights;
  Activation activation;
  bool gated;
  float* out;            // dense rows of `width`
  float* preactivation;  // likewise, or null

  int64_t strips() const { return ceil_div(width, kStrip); }
  int64_t packed_width() const { return round_up(width, kPadding) * (gated ? 2 : 1); }

  // Computes one strip of up to kMaxBlockRows rows of the output, from the same rows of `x`.
  void run(const float* x, int64_t x_stride, int64_t first_row, int64_t rows, int64_t strip) const;
};

// The rows that a task should take, where there are `strips` tasks for each block of rows.
int64_t block_rows(int64_t rows, int64_t depth, int64_t strips);

}  // namespace fuseline::cpu::FUSELINE_ISA

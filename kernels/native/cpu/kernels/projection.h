// Rows times packed weights, with an epilogue: the unit of work of the linear and expert kernels.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/gemm.h"

namespace fuseline::cpu::FUSELINE_ISA {

// How weights are packed (see cpu/packing.py): in strips, one after another, each a row of fp32
// biases and then `depth` rows in the weights' format. A gated projection has two matrices, whose
// strips alternate.
struct StripLayout {
  int64_t strip;  // its columns: the kBestStrip of the machine that planned the model
  WeightFormat format;

  // The last strip is padded only to a multiple of this.
  int64_t padding() const { return strip / 3; }
  bool has_whole_vectors() const { return padding() % kLanes == 0; }
};

StripLayout read_layout(CpuCall& call);

constexpr int64_t kMaxBlockRows = 256;

struct Projection {
  int64_t depth, width;
  StripLayout layout;
  const char* weights;
  Activation activation;
  bool gated;
  float* out;            // dense rows of `width`
  float* preactivation;  // likewise, or null

  int64_t strips() const { return ceil_div(width, layout.strip); }
  int64_t packed_width() const { return round_up(width, layout.padding()) * (gated ? 2 : 1); }
  int64_t column_bytes() const { return sizeof(float) + depth * weight_bytes(layout.format); }

  // Computes one strip of up to kMaxBlockRows rows of the output, from the same rows of `x`.
  void run(const float* x, int64_t x_stride, int64_t first_row, int64_t rows, int64_t strip) const;
};

// The rows that a task should take, where there are `strips` tasks for each block of rows.
int64_t block_rows(int64_t rows, int64_t depth, int64_t strips);

}  // namespace fuseline::cpu::FUSELINE_ISA

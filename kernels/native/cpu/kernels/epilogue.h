// Applies the activation to a product's sums, multiplies by the gate, and writes the output.
#pragma once

#include "cpu/kernels/activations.h"

namespace fuseline::cpu::FUSELINE_ISA {

struct SumBlock {
  int64_t rows, columns, stride;
  const float* sums;     // with their bias; rows are padded to whole vectors
  const float* factors;  // the second product of a gated projection, or null
  float* out;
  int64_t out_stride;
};

void apply_epilogue(Activation activation, const SumBlock& block);

}  // namespace fuseline::cpu::FUSELINE_ISA

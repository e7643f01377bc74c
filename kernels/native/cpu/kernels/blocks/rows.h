// Rounds rows of floats by block, as `rounded_rows` of problems/quantisation.py does.
#pragma once

#include "cpu/kernels/blocks/layout.h"

namespace fuseline::cpu::FUSELINE_ISA::blocks {

// One run of one row. The workspace has the first run of every row, then the second, and so on.
struct RowRun {
  int8_t terms[kLongRun];
  float scale, sum;
  int32_t start;  // what the integer sums start from, to undo the move of the weights
};
static_assert(sizeof(RowRun) == 44, "cpu/block_linear.py sizes the workspace");

// Writes the row's runs, `stride` apart.
void round_row(const float* x, const Layout& layout, RowRun* runs, int64_t stride);

}  // namespace fuseline::cpu::FUSELINE_ISA::blocks

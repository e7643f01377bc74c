// Rounds rows of floats to a tile of bytes. The caller sets the tile's `rows` and `blocks`.
#pragma once

#include "cpu/kernels/bytes/layout.h"
#include "cpu/kernels/grid.h"

namespace fuseline::cpu::FUSELINE_ISA::bytes {

struct FloatRows {
  const float* data;
  int64_t stride, depth;

  const float* operator[](int64_t row) const { return data + row * stride; }
};

// As a quantised file asks.
void round_to_grid(FloatRows x, Grid grid, Limits limits, RowTile& tile);

// For `precision: int8`: after the rotation of hadamard.py, and with scales of each row's own.
void rotate_and_round(FloatRows x, Limits limits, RowTile& tile);

}  // namespace fuseline::cpu::FUSELINE_ISA::bytes

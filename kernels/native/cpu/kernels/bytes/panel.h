// A tile of rounded rows times a few strips of weights, as floats.
#pragma once

#include "cpu/kernels/bytes/layout.h"
#include "cpu/kernels/grid.h"

namespace fuseline::cpu::FUSELINE_ISA::bytes {

// Three AVX-512 vectors; it divides the usual widths of transformers.
constexpr int kPanelStrips = 3, kPanelColumns = kPanelStrips * kStripColumns;

struct Panel {
  const char* weights;
  int64_t strips;  // at most kPanelStrips
  int32_t centre;
  Grid grid;  // what the products are rounded to before the bias, if anything
};

// Writes whole strips of rows to `out`. A panel meets `tiles` tiles in turn, of which this is
// number `turn`; each fetches its share of the next panel into the cache.
void multiply(RowTile& tile, const Panel& panel, int64_t turn, int64_t tiles, float* out,
              int64_t out_stride);

}  // namespace fuseline::cpu::FUSELINE_ISA::bytes

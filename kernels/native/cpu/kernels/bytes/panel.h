// A tile of rounded rows times a few strips of weights, as floats.
#pragma once

#include "cpu/kernels/bytes/layout.h"
#include "cpu/kernels/grid.h"

namespace fuseline::cpu::FUSELINE_ISA::bytes {

// Three AVX-512 vectors; it divides the usual widths of transformers.
constexpr int kPanelStrips = 3, kPanelColumns = kPanelStrips * kStripColumns;

// A few strips of weights, multiplied by `tiles` tiles in turn. Each tile prefetches its share of
// the next panel.
struct Panel {
  Panel(const char* weights, int64_t strips, int64_t blocks, int32_t centre, Grid grid,
        int64_t tiles);

  const char* weights;
  int64_t strips;  // at most kPanelStrips
  int32_t centre;
  Grid grid;                  // what the products are rounded to before the bias, if anything
  int64_t lead, share, pace;  // of the fetching, in bytes
};

struct OutRows {
  float* data;
  int64_t stride;
};

// Writes whole strips of rows to `out`. `last` is where they end up, and is fetched meanwhile.
void multiply(RowTile& tile, const Panel& panel, int64_t turn, OutRows out, OutRows last);

}  // namespace fuseline::cpu::FUSELINE_ISA::bytes

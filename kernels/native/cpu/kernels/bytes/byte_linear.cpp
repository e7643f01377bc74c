// Implements problems/linear.py in 8-bit integers. The rows are quantised once, for all outputs.
#include "cpu/kernels/bytes/panel.h"
#include "cpu/kernels/bytes/rows.h"
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/tasks.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace bytes {
namespace {

constexpr int kMaxOutputs = 16;
// A task's rows stay in L2 from panel to panel, beside two panels.
constexpr int64_t kCachedBytes = 128 * 1024, kMinTiles = 8, kMaxTiles = 48;

// In the order of `Rounding` in cpu/byte_linear.py.
enum Rounding { kRotated, kToGrid, kByTensor };

struct Matrix {
  const char* strips;  // null for the gate of an output that has none
  Grid grid;
};

struct Output {
  int64_t width;
  Matrix matrix, gate;
  float* out;
  float* preactivation;  // or null

  int64_t panels() const { return ceil_div(width, kPanelColumns); }
};

// `Grid.spanning` of problems/quantisation.py.
Grid spanning_grid(const CpuCall& call, FloatRows x, int64_t rows) {
  constexpr int kMaxParts = 64, kChains = 4;
  constexpr int64_t kGrain = 32768;  // the floats that are worth waking a thread for
  const int64_t parts = least(least(kMaxParts, core_count()), ceil_div(rows * x.depth + 1, kGrain));
  float lows[kMaxParts], highs[kMaxParts];
  parallel(call, parts, [&](int64_t part) {
    Vec low[kChains] = {}, high[kChains] = {};
    const auto take = [&](int chain, Vec values) {
      low[chain] = min(values, low[chain]), high[chain] = max(values, high[chain]);
    };
    for (int64_t row = rows * part / parts, end = rows * (part + 1) / parts; row < end; ++row) {
      int64_t i = 0;
      for (; i + kChains * kLanes <= x.depth; i += kChains * kLanes)
#pragma GCC unroll 4
        for (int chain = 0; chain < kChains; ++chain)
          take(chain, load(x[row] + i + chain * kLanes));
      for (; i < x.depth; i += kLanes) take(0, load(x[row] + i, x.depth - i));
    }
    lows[part] = min(min(min(low[0], low[1]), min(low[2], low[3])));
    highs[part] = max(max(max(high[0], high[1]), max(high[2], high[3])));
  });
  float low = 0, high = 0;
  for (int64_t part = 0; part < parts; ++part) {
    low = lows[part] < low ? lows[part] : low;
    high = highs[part] > high ? highs[part] : high;
  }
  const float scale = high > low ? (high - low) / 255 : 1;
  const float zero_point = round(min(max(splat(-low / scale), Vec{}), splat(255)))[0];
  return {scale, -zero_point, 255 - zero_point};
}

// The rows, in tiles whose heights differ by one at most.
struct Tiles {
  int64_t rows, blocks;
  int64_t count = ceil_div(rows, kRowsPerTile);
  char* workspace = nullptr;

  int64_t first_row(int64_t tile) const { return tile * rows / count; }
  RowTile& operator[](int64_t tile) const {
    return *reinterpret_cast<RowTile*>(workspace + tile * RowTile::size(blocks));
  }
};

// Computes one panel of an output for some of the tiles.
void project(const Output& output, Activation activation, int32_t centre, int64_t panel,
             const Tiles& tiles, int64_t first, int64_t end) {
  const int64_t width = output.width, column = panel * kPanelColumns;
  const int64_t columns = least(kPanelColumns, width - column);
  const bool gated = output.gate.strips;
  const bool plain =
      activation == kIdentity && !gated && !output.preactivation && columns % kStripColumns == 0;
  const auto panel_of = [&](const Matrix& matrix) {
    return Panel(matrix.strips + panel * kPanelStrips * strip_bytes(tiles.blocks),
                 ceil_div(columns, kStripColumns), tiles.blocks, centre, matrix.grid, end - first);
  };
  const Panel weights = panel_of(output.matrix), gate = gated ? panel_of(output.gate) : weights;
  int64_t corner = tiles.first_row(first) * width + column;
  for (int64_t i = first; i < end; ++i) {
    RowTile& tile = tiles[i];
    const OutRows out{output.out + corner, width};
    if (plain) {
      multiply(tile, weights, i - first, out, out);
    } else {
      alignas(kLineBytes) float sums[kRowsPerTile * kPanelColumns];
      alignas(kLineBytes) float factors[kRowsPerTile * kPanelColumns];
      multiply(tile, weights, i - first, {sums, kPanelColumns}, out);
      if (gated) multiply(tile, gate, i - first, {factors, kPanelColumns}, {});
      if (output.preactivation)
        apply_epilogue(kIdentity, {tile.rows, columns, kPanelColumns, sums, nullptr,
                                   output.preactivation + corner, width});
      apply_epilogue(activation, {tile.rows, columns, kPanelColumns, sums,
                                  gated ? factors : nullptr, output.out + corner, width});
    }
    corner += tile.rows * width;
  }
}

Matrix read_matrix(CpuCall& call, int64_t width, int64_t blocks) {
  if (call.absent()) return {};
  return {call.bytes(ceil_div(width, kStripColumns), strip_bytes(blocks)), read_grid(call)};
}

Limits read_limits(CpuCall& call, int64_t blocks) {
  const char* packed = call.bytes(blocks + 1, kLineBytes);
  Limits limits{0, packed + kLineBytes};
  __builtin_memcpy(&limits.centre, packed, sizeof limits.centre);
  return limits;
}

void run(CpuCall& call) {
  const int64_t rows = call.size(), depth = call.size(kMaxDepth), blocks = ceil_div(depth, kBlock);
  const View view = call.matrices({0, {}, 1}, rows, depth);
  const FloatRows x{reinterpret_cast<const float*>(view.data), view.row_stride, depth};
  const auto rounding = Rounding(call.size(kByTensor));
  Grid grid = read_grid(call);
  const Limits limits = read_limits(call, blocks);
  Tiles tiles{rows, blocks};
  tiles.workspace = static_cast<char*>(call.dense(1, tiles.count, RowTile::size(blocks)));
  const auto activation = Activation(call.size(kSilu));

  Output outputs[kMaxOutputs];
  int64_t panels = 0;
  for (int64_t i = 0, count = call.size(kMaxOutputs); i < count; ++i) {
    const int64_t width = call.size(INT32_MAX);
    outputs[i] = {width, read_matrix(call, width, blocks), read_matrix(call, width, blocks),
                  call.floats(rows, width), call.absent() ? nullptr : call.floats(rows, width)};
    require(outputs[i].matrix.strips || width == 0, "an output has no weights");
    panels += outputs[i].panels();
  }
  if (rows == 0 || panels == 0) return;

  if (rounding == kByTensor) grid = spanning_grid(call, x, rows);
  parallel_ranges(call, tiles.count, 2 * kRowsPerTile * depth, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) {
      const int64_t row = tiles.first_row(i);
      RowTile& tile = tiles[i] = {};
      tile.rows = tiles.first_row(i + 1) - row, tile.blocks = blocks;
      if (rounding == kRotated)
        rotate_and_round({x[row], x.stride, depth}, limits, tile);
      else
        round_to_grid({x[row], x.stride, depth}, grid, limits, tile);
    }
  });

  const int64_t cached = kCachedBytes / (most(blocks, 1) * RowTile::kBlockBytes);
  // Three tasks for each core even out the load.
  const int64_t groups = most(ceil_div(tiles.count, least(kMaxTiles, most(kMinTiles, cached))),
                              least(ceil_div(3 * core_count(), panels), tiles.count));
  parallel(call, groups * panels, [&](int64_t task) {
    const int64_t group = task / panels;
    int64_t panel = task % panels;
    const Output* output = outputs;
    for (; panel >= output->panels(); ++output) panel -= output->panels();
    project(*output, activation, limits.centre, panel, tiles, group * tiles.count / groups,
            (group + 1) * tiles.count / groups);
  });
}

}  // namespace
}  // namespace bytes

void byte_linear(CpuCall& call) { bytes::run(call); }

}  // namespace fuseline::cpu::FUSELINE_ISA

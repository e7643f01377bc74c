#include "cpu/kernels/projection.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace {

// On Zen 4, depth blocks of 128 to 1024 were within 3% of each other. Two of this size, the one in
// use and the one being fetched, fit the smallest L2 that comes with AVX2.
constexpr int64_t kDepthBlock = 384;
// With few rows the weights' arrival sets the pace, and short blocks start fetching them sooner.
constexpr int64_t kFewRows = 32, kShortDepthBlock = 128;
// 400 KB of rows. Half and twice as many were 5 to 10% slower at a depth of 3072.
constexpr int64_t kBlockFloats = 100'000, kMinRows = 64;

// Multiplies a block of rows by one strip, while the weights that follow it are fetched.
void multiply_strip(const float* x, int64_t x_stride, int64_t rows, int64_t depth,
                    const float* strip, int64_t columns, float* sums, float* result,
                    int64_t result_stride) {
  const int64_t blocks =
                    most(1, ceil_div(depth, rows <= kFewRows ? kShortDepthBlock : kDepthBlock)),
                step = ceil_div(depth, blocks);
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = block * step, count = least(step, depth - first);
    const float* weights = strip + (1 + first) * columns;
    const bool last = block == blocks - 1;
    multiply({rows, count, columns, x + first, x_stride, 1, weights, columns,
              block ? sums : nullptr, last ? result : sums, last ? result_stride : kStrip,
              last ? strip : nullptr, reinterpret_cast<uintptr_t>(weights + count * columns),
              step * columns * 4});
  }
}

struct Block {
  int64_t rows, columns;
  const float* sums;
  const float* factors;  // the second product of a gated projection, or null
  float* out;
  int64_t out_stride;
};

template <Vec (*activate)(Vec)>
void epilogue(const Block block) {
  for (int64_t row = 0; row < block.rows; ++row) {
    float* out = block.out + row * block.out_stride;
    for (int64_t column = 0; column < block.columns; column += kLanes) {
      Vec value = activate(load(block.sums + row * kStrip + column));
      if (block.factors) value *= load(block.factors + row * kStrip + column);
      store(out + column, value, block.columns - column);
    }
  }
}

constexpr void (*kEpilogues[])(Block) = {epilogue<identity>, epilogue<relu>, epilogue<gelu>,
                                         epilogue<gelu_tanh>, epilogue<silu>};

}  // namespace

void Projection::run(const float* x, int64_t x_stride, int64_t first_row, int64_t rows,
                     int64_t strip) const {
  alignas(kLineBytes) float sums[kMaxBlockRows * kStrip], factors[kMaxBlockRows * kStrip];
  const int64_t first_column = strip * kStrip, corner = first_row * width + first_column;
  const int64_t columns = least(kStrip, width - first_column), padded = round_up(columns, kPadding);
  const float* packed = weights + (depth + 1) * first_column * (gated ? 2 : 1);
  x += first_row * x_stride;

  if (activation == kIdentity && !gated && !preactivation && columns == padded)
    return multiply_strip(x, x_stride, rows, depth, packed, padded, sums, out + corner, width);

  multiply_strip(x, x_stride, rows, depth, packed, padded, sums, sums, kStrip);
  if (gated)
    multiply_strip(x, x_stride, rows, depth, packed + (depth + 1) * padded, padded, factors,
                   factors, kStrip);
  if (preactivation)
    epilogue<identity>({rows, columns, sums, nullptr, preactivation + corner, width});
  kEpilogues[activation]({rows, columns, sums, gated ? factors : nullptr, out + corner, width});
}

int64_t block_rows(int64_t rows, int64_t depth, int64_t strips) {
  // The block stays in L2 from strip to strip, unless so few rows would leave the weights too
  // little time to arrive.
  const int64_t cached = least(kMaxBlockRows, most(kMinRows, kBlockFloats / most(depth, 1)));
  // Three tasks for each core even out the load, as long as each still has two tiles.
  const int64_t shared = least(ceil_div(3 * core_count(), strips), rows / (2 * kTileRows));
  const int64_t blocks = most(ceil_div(rows, cached), shared);
  return least(kMaxBlockRows, round_up(ceil_div(rows, blocks), kTileRows));
}

}  // namespace fuseline::cpu::FUSELINE_ISA

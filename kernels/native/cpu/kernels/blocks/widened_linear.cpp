// Implements problems/linear.py for integer weights and float rows. Weights are widened
// (dequantised) as they are used. The result is bit-identical to the fp32 kernel's on a widened
// copy.
#include "cpu/kernels/blocks/outputs.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/tasks.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace blocks {
namespace {

// The weights in a panel. With few rows it has to stay in L1, since each weight is used so little.
constexpr int64_t kPanelWeights = 384 * kStrip, kSmallPanelWeights = 96 * kStrip, kFewRows = 32;
// A task's rows should stay in L2, but with fewer than 128 the widening takes over 3% of its time.
constexpr int64_t kTaskFloats = 100'000, kMinTaskRows = 128;
constexpr int kVectors = 3;  // of columns, that are widened side by side

struct FloatRows {
  const float* data;
  int64_t stride;
};

// Term `term` of a step, as a signed integer. Its bits become the low end of a float's mantissa.
template <int kBits>
FUSELINE_INLINE Vec integer_term(Bits step, int term) {
  const int place = term % 4 * 8 + term / 4 * 4, shift = place % 16;
  const float power = 1 << (23 - shift);
  const Bits bits = (place < 16 ? step : step >> 16) & (((1u << kBits) - 1) << shift);
  return Vec(bits | Bits(splat(power))) - (power + (1 << (kBits - 1)));
}

// Calls `use(term, v, weights)` for `kCount` vectors of columns. The last step is taken whole.
template <int kBits, bool kZeroPoints, int kCount, class Use>
FUSELINE_INLINE void widen(Span span, int64_t line_bytes, int64_t column, Use use) {
  constexpr int kTerms = 32 / kBits;
  const auto vector = [&](const char* line, int v) {
    return load_ints(line + 4 * (column + v * kLanes));
  };
  Vec scales[kCount], zero_points[kCount];
#pragma GCC unroll 3
  for (int v = 0; v < kCount; ++v) {
    scales[v] = Vec(vector(span.scales, v));
    zero_points[v] = kZeroPoints ? Vec(vector(span.scales + line_bytes, v)) : Vec{};
  }
  const char* line = span.steps;
  for (int64_t first = 0; first < span.terms; first += kTerms, line += line_bytes) {
    Bits steps[kCount];
#pragma GCC unroll 3
    for (int v = 0; v < kCount; ++v) {
      steps[v] = Bits(vector(line, v));
      prefetch(reinterpret_cast<uintptr_t>(line) + 4 * (column + v * kLanes) + kLeadBytes);
    }
#pragma GCC unroll 8
    for (int term = 0; term < kTerms; ++term)
#pragma GCC unroll 3
      for (int v = 0; v < kCount; ++v)
        use(first + term, v, (integer_term<kBits>(steps[v], term) - zero_points[v]) * scales[v]);
  }
}

// Widens each panel once, for the fp32 product. Only the widening fetches weights ahead: they are
// so few that the product's own fetching cost more than it saved, by 5% on Skylake.
template <int kBits, bool kZeroPoints>
void multiply_panels(const Layout& layout, FloatRows x, const Task& task) {
  // Steps are taken whole, so a panel may run over by two.
  alignas(kLineBytes) float panel[kPanelWeights + 16 * kStrip], sums[kMaxTaskRows * kBestStrip];
  const int64_t longest = (task.rows <= kFewRows ? kSmallPanelWeights : kPanelWeights) / kBestStrip;
  const int64_t depth = layout.depth, limit = ceil_div(depth, most(1, ceil_div(depth, longest)));
  const int64_t line_bytes = task.strip.line_bytes();
  for (int64_t column = 0; column < task.strip.columns; column += kBestStrip) {
    const int64_t columns = least(kBestStrip, task.strip.columns - column);
    SpanReader<kBits> reader(layout, task.strip);
    int64_t first = 0;
    do {
      int64_t count = 0;
      while (count < limit && !reader.done()) {
        const Span span = reader.next(round_up(limit - count, 8));
        for (int64_t at = 0; at < columns; at += kLanes) {
          float* const to = panel + count * kBestStrip + at;
          widen<kBits, kZeroPoints, 1>(
              span, line_bytes, column + at,
              [&](int64_t term, int, Vec weights) { store(to + term * kBestStrip, weights); });
        }
        count += span.terms;
      }
      const float *const a = x.data + first, *const start = first ? sums : nullptr;
      Product product{task.rows, count,      columns, a,    x.stride,  1,
                      panel,     kBestStrip, start,   sums, kBestStrip};
      if (reader.done()) {
        product.bias = task.bias ? task.bias + column : nullptr;
        product.c = task.out + column, product.c_stride = task.out_stride;
        product.destination = task.destination + column;
        product.destination_stride = task.destination_stride;
      }
      multiply(product);
      first += count;
    } while (!reader.done());
  }
}

// Widens in registers. It takes whole strips, and blocks of whole steps.
template <int kBits, bool kZeroPoints, int kRows>
void multiply_few(const Layout& layout, FloatRows x, const Task& task) {
  for (int64_t column = 0; column < kStripColumns; column += kVectors * kLanes) {
    Vec sums[kRows][kVectors] = {};
    const float* terms = x.data;
    for (SpanReader<kBits> reader(layout, task.strip); !reader.done();) {
      const Span span = reader.next(layout.block);
      widen<kBits, kZeroPoints, kVectors>(span, 4 * kStripColumns, column,
                                          [&](int64_t term, int v, Vec weights) {
#pragma GCC unroll 4
                                            for (int r = 0; r < kRows; ++r)
                                              sums[r][v] += terms[r * x.stride + term] * weights;
                                          });
      terms += span.terms;
    }
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = column + v * kLanes;
      const Vec bias = task.bias ? load(task.bias + at) : Vec{};
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) store(task.out + r * task.out_stride + at, sums[r][v] + bias);
    }
  }
}

template <int kBits, bool kZeroPoints>
void multiply_strip(const Layout& layout, FloatRows x, const Task& task) {
  const bool whole =
      task.strip.columns == kStripColumns && layout.block % 8 == 0 && layout.depth % 8 == 0;
  if (whole && task.rows == 1) return multiply_few<kBits, kZeroPoints, 1>(layout, x, task);
  if (whole && task.rows == 2) return multiply_few<kBits, kZeroPoints, 2>(layout, x, task);
  if constexpr (kLanes == 16) {  // the others have too few registers
    if (whole && task.rows == 3) return multiply_few<kBits, kZeroPoints, 3>(layout, x, task);
    if (whole && task.rows == 4) return multiply_few<kBits, kZeroPoints, 4>(layout, x, task);
  }
  multiply_panels<kBits, kZeroPoints>(layout, x, task);
}

// By whether there are 8 bits, then by whether there are zero points.
constexpr void (*kMultiply[2][2])(const Layout&, FloatRows, const Task&) = {
    {multiply_strip<4, false>, multiply_strip<4, true>},
    {multiply_strip<8, false>, multiply_strip<8, true>}};

void round_rows(const CpuCall& call, FloatRows x, int64_t rows, int64_t depth, Grid grid,
                float* rounded) {
  parallel_ranges(call, rows, depth, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row)
      for (int64_t i = 0; i < depth; i += kLanes)
        store(rounded + row * depth + i, grid.rounded(load(x.data + row * x.stride + i, depth - i)),
              depth - i);
  });
}

void run(CpuCall& call) {
  const Layout layout = read_layout(call);
  const int64_t rows = call.size(), depth = layout.depth;
  const View view = call.matrices({0, {}, 1}, rows, depth);
  FloatRows x{reinterpret_cast<const float*>(view.data), view.row_stride};
  if (const Grid grid = read_grid(call)) {
    float* const rounded = call.floats(rows, depth);
    round_rows(call, x, rows, depth, grid, rounded);
    x = {rounded, depth};
  }
  const Outputs outputs(call, layout, rows);
  if (outputs.empty()) return;

  const auto multiply = kMultiply[layout.bits == 8][layout.has_zero_points];
  const int64_t cached = least(kMaxTaskRows, most(kMinTaskRows, kTaskFloats / most(depth, 1)));
  outputs.compute(cached, [&](const Task& task) {
    multiply(layout, {x.data + task.first_row * x.stride, x.stride}, task);
  });
}

}  // namespace
}  // namespace blocks

void widened_linear(CpuCall& call) { blocks::run(call); }

}  // namespace fuseline::cpu::FUSELINE_ISA

// Implements problems/norm.py: LayerNorm and RMSNorm, with the residual sum.
#include "cpu/kernels/tasks.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace {

// A row's sums are kept in this many parts, so that an addition need not wait for the one before.
// LayerNorm over 384 columns became 1.3 times as fast, on Zen 3.
constexpr int kChains = 4;

// Calls `body(column, count, chain)` for each vector of a row; `count` is a constant for all but
// the last.
template <class Body>
FUSELINE_INLINE void each_vector(int64_t width, Body body) {
  int64_t column = 0;
  for (; column + kChains * kLanes <= width; column += kChains * kLanes)
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) body(column + chain * kLanes, kLanes, chain);
  for (; column + kLanes <= width; column += kLanes) body(column, kLanes, 0);
  if (column < width) body(column, width - column, 0);
}

FUSELINE_INLINE float total_of(const Vec (&parts)[kChains]) {
  return sum((parts[0] + parts[1]) + (parts[2] + parts[3]));
}

struct Norm {
  int64_t width;
  bool centred;
  float epsilon;
  const float* scale;
  const float* bias;  // may be null
};

// `sums` receives x + residual, and may be `out`.
void normalise(const Norm norm, const float* x, const float* residual, float* sums, float* out) {
  Vec total[kChains] = {};
  if (residual || norm.centred)
    each_vector(norm.width, [&](int64_t i, int64_t count, int chain) {
      Vec value = load(x + i, count);
      if (residual) store(sums + i, value += load(residual + i, count), count);
      total[chain] += value;
    });
  const float* const input = x;
  if (residual) x = sums;

  // Where the mean dwarfs the deviations, its own rounding error matters. The deviations from it
  // are exact then, so their mean is that error.
  const float mean = norm.centred ? total_of(total) / norm.width : 0;
  Vec deviations[kChains] = {}, squares[kChains] = {};
  each_vector(norm.width, [&](int64_t i, int64_t count, int chain) {
    const Vec deviation = first_lanes(count) ? load(x + i, count) - mean : Vec{};
    deviations[chain] += deviation;
    squares[chain] += deviation * deviation;
  });
  const float error = norm.centred ? total_of(deviations) / norm.width : 0;
  const float variance = total_of(squares) / norm.width - error * error;
  const float factor = 1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + norm.epsilon);

  const auto prefetch_next = [&](const float* row, int64_t i) {
    prefetch(reinterpret_cast<uintptr_t>(row + i) + 2 * norm.width * sizeof(float));
  };
  each_vector(norm.width, [&](int64_t i, int64_t count, int) {
    const Vec unit = (load(x + i, count) - mean - error) * factor;
    const Vec shift = norm.bias ? load(norm.bias + i, count) : Vec{};
    // Between two products, the rows are seldom in this core's cache.
    prefetch_next(input, i), prefetch_next(out, i);
    if (residual) prefetch_next(residual, i);
    store(out + i, unit * load(norm.scale + i, count) + shift, count);
  });
}

}  // namespace

void norm(CpuCall& call) {
  const int64_t rows = call.size(), width = call.size();
  const Norm norm{width, call.size(1) == 1, call.real(), call.floats(width),
                  call.absent() ? nullptr : call.floats(width)};
  const float* x = call.floats(rows, width);
  const int64_t period = call.size();
  const float* residual = call.absent() ? nullptr : call.floats(period, width);
  float* out = call.floats(rows, width);
  float* saved = call.absent() ? nullptr : call.floats(rows, width);
  if (rows == 0 || width == 0) return;
  require(!residual || period > 0, "the residual has no rows");

  parallel_ranges(call, rows, width, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      const int64_t at = row * width;
      if (saved && !residual) __builtin_memcpy(saved + at, x + at, width * sizeof(float));
      normalise(norm, x + at, residual ? residual + row % period * width : nullptr,
                (saved ? saved : out) + at, out + at);
    }
  });
}

}  // namespace fuseline::cpu::FUSELINE_ISA

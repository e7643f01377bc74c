#include "cpu/kernels/blocks/outputs.h"

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/tasks.h"

namespace fuseline::cpu::FUSELINE_ISA::blocks {
namespace {

// A task with fewer rows spends much of its time unpacking the weights.
constexpr int64_t kMinSharedRows = 16;

void round_and_add_bias(const Task& task, Grid grid, const float* bias) {
  for (int64_t row = 0; row < task.rows; ++row)
    for (int64_t column = 0; column < task.strip.columns; column += kLanes) {
      float* at = task.out + row * task.out_stride + column;
      store(at, grid.rounded(load(at)) + load(bias + column));
    }
}

}  // namespace

Outputs::Outputs(CpuCall& call, const Layout& layout, int64_t rows)
    : call_(call),
      rows_(rows),
      column_bytes_(4 * layout.lines()),
      activation_(Activation(call.size(kSilu))) {
  for (int64_t i = 0, count = call.size(kMaxOutputs); i < count; ++i) {
    const int64_t width = call.size(INT32_MAX);
    const auto matrix = [&]() -> Matrix {
      if (call.absent()) return {};
      return {call.bytes(column_bytes_, round_up(width, kPadding)), read_grid(call)};
    };
    outputs_[i] = {width, matrix(), matrix(), call.floats(rows, width),
                   call.absent() ? nullptr : call.floats(rows, width)};
    require(outputs_[i].matrix.strips || width == 0, "an output has no weights");
    strips_ += outputs_[i].strips();
  }
}

void Outputs::compute(int64_t task_rows, void* state, Callback multiply) const {
  // Three tasks for each core even out the load.
  const int64_t shared = least(ceil_div(3 * core_count(), strips_), rows_ / kMinSharedRows);
  const int64_t groups = most(ceil_div(rows_, task_rows), shared);
  // Whole tiles of the fp32 product.
  const int64_t step = least(task_rows, round_up(ceil_div(rows_, groups), 8));
  parallel(call_, ceil_div(rows_, step) * strips_, [&](int64_t task) {
    const int64_t first = task / strips_ * step;
    int64_t strip = task % strips_;
    const Output* output = outputs_;
    for (; strip >= output->strips(); ++output) strip -= output->strips();
    project(*output, strip * kStripColumns, first, least(step, rows_ - first), state, multiply);
  });
}

void Outputs::project(const Output& output, int64_t column, int64_t first_row, int64_t rows,
                      void* state, Callback multiply) const {
  const int64_t width = output.width, corner = first_row * width + column;
  const int64_t columns = least(kStripColumns, width - column);
  const int64_t padded = round_up(columns, kPadding);
  const auto product = [&](const Matrix& matrix, float* out, int64_t stride) {
    const Strip strip{matrix.strips + column * column_bytes_, padded};
    const auto* bias = reinterpret_cast<const float*>(strip.data);
    const Task task{first_row,           rows, strip, matrix.grid ? nullptr : bias, out, stride,
                    output.out + corner, width};
    multiply(state, task);
    if (matrix.grid) round_and_add_bias(task, matrix.grid, bias);
  };

  const bool gated = output.gate.strips;
  if (activation_ == kIdentity && !gated && !output.preactivation && columns == padded)
    return product(output.matrix, output.out + corner, width);

  alignas(kLineBytes) float sums[kMaxTaskRows * kStripColumns];
  alignas(kLineBytes) float factors[kMaxTaskRows * kStripColumns];
  product(output.matrix, sums, padded);
  if (gated) product(output.gate, factors, padded);
  if (output.preactivation)
    apply_epilogue(kIdentity,
                   {rows, columns, padded, sums, nullptr, output.preactivation + corner, width});
  apply_epilogue(activation_, {rows, columns, padded, sums, gated ? factors : nullptr,
                               output.out + corner, width});
}

}  // namespace fuseline::cpu::FUSELINE_ISA::blocks

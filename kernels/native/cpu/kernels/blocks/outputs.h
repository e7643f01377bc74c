// What the kernels for block-quantised weights share: their outputs, tasks and epilogue.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/blocks/layout.h"
#include "cpu/kernels/grid.h"

namespace fuseline::cpu::FUSELINE_ISA::blocks {

constexpr int64_t kMaxTaskRows = 256;

// Some rows times one strip. Its padding is written too.
struct Task {
  int64_t first_row, rows;
  Strip strip;
  const float* bias;  // or null
  float* out;
  int64_t out_stride;
  const float* destination;  // the rows that the result will end in, after the epilogue
  int64_t destination_stride;
};

// Fetches a task's destination into the cache, a few rows for each part of the depth.
class DestinationFetcher {
 public:
  DestinationFetcher(const Task& task, int64_t depth, int64_t part)
      : next_(reinterpret_cast<uintptr_t>(task.destination)),
        stride_(4 * task.destination_stride),
        left_(task.rows),
        pace_(ceil_div(task.rows * part, most(depth, 1))) {}

  FUSELINE_INLINE void fetch_some() {
    for (int64_t i = least(pace_, left_); i > 0; --i, --left_, next_ += stride_)
#pragma GCC unroll 3
      for (int byte = 0; byte < 4 * kStripColumns; byte += kLineBytes) prefetch(next_ + byte);
  }

 private:
  uintptr_t next_;
  int64_t stride_, left_, pace_;
};

class Outputs {
 public:
  // Reads what cpu/integer_outputs.py writes.
  Outputs(CpuCall& call, const Layout& layout, int64_t rows);

  bool empty() const { return rows_ == 0 || strips_ == 0; }

  // Fills the outputs. `multiply` is handed tasks of at most `task_rows` rows.
  template <class Multiply>
  void compute(int64_t task_rows, Multiply multiply) const {
    compute(task_rows, &multiply,
            [](void* state, const Task& task) { (*static_cast<Multiply*>(state))(task); });
  }

 private:
  static constexpr int kMaxOutputs = 16;
  using Callback = void (*)(void* state, const Task& task);

  struct Matrix {
    const char* strips;  // null for the gate of an output that has none
    Grid grid;
  };

  struct Output {
    int64_t width;
    Matrix matrix, gate;
    float* out;
    float* preactivation;  // or null

    int64_t strips() const { return ceil_div(width, kStripColumns); }
  };

  void compute(int64_t task_rows, void* state, Callback multiply) const;
  void project(const Output& output, int64_t column, int64_t first_row, int64_t rows, void* state,
               Callback multiply) const;

  const CpuCall& call_;
  const int64_t rows_, column_bytes_;
  const Activation activation_;
  Output outputs_[kMaxOutputs];
  int64_t strips_ = 0;
};

}  // namespace fuseline::cpu::FUSELINE_ISA::blocks

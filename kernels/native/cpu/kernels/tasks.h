// Splitting a kernel's work into tasks. No split changes a result, so runs are deterministic.
#pragma once

#include "cpu/kernels/simd.h"

namespace fuseline::cpu::FUSELINE_ISA {

template <class Task>
void parallel(const CpuCall& call, int64_t count, Task task) {
  call.parallel(count, [](void* state, size_t i) { (*static_cast<Task*>(state))(i); }, &task);
}

// Calls `task(first, end)` over `count` items, each of which costs about `floats` loads.
template <class Task>
void parallel_ranges(const CpuCall& call, int64_t count, int64_t floats, Task task) {
  // Waking the pool costs 1 to 3 us, which is about what this many floats take.
  constexpr int64_t kGrain = 8192;
  const int64_t step = most(ceil_div(kGrain, most(floats, 1)), ceil_div(count, 8 * core_count()));
  parallel(call, ceil_div(count, step),
           [&](int64_t i) { task(i * step, least(count, (i + 1) * step)); });
}

// A position in a Shape, counted in row-major order.
class Cursor {
 public:
  Cursor(const Shape& shape, int64_t position) : shape_(shape) {
    for (int axis = shape.rank - 1; axis >= 0; --axis) {
      index_[axis] = position % shape.sizes[axis];
      position /= shape.sizes[axis];
    }
  }

  void advance() {
    for (int axis = shape_.rank - 1; axis >= 0 && ++index_[axis] == shape_.sizes[axis]; --axis)
      index_[axis] = 0;
  }

  template <class T = float>
  T* in(const View& view) const {
    int64_t offset = 0;
    for (int axis = 0; axis < shape_.rank; ++axis) offset += index_[axis] * view.strides[axis];
    return reinterpret_cast<T*>(view.data) + offset;
  }

 private:
  const Shape& shape_;
  int64_t index_[kMaxRank];
};

}  // namespace fuseline::cpu::FUSELINE_ISA

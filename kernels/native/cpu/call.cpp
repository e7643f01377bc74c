#include "cpu/call.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <thread>

#ifdef __linux__
#include <sched.h>
#endif

#include "program/errors.h"
#include "program/invocation.h"

namespace fuseline::cpu {
namespace {

int64_t times(int64_t a, int64_t b) {
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product)) throw GuardError("a size overflows");
  return product;
}

}  // namespace

CpuCall::CpuCall(const Invocation& invocation, const Launch& launch, char* const* workspace)
    : invocation_(invocation), launch_(launch), workspace_(workspace) {}

void CpuCall::malformed() const {
  throw KernelError("argument " + std::to_string(next_ - 1) + " of " + launch_.entry +
                    " is missing, of the wrong kind or out of bounds");
}

const Argument& CpuCall::next() {
  if (next_++ >= launch_.arguments.size()) malformed();
  return launch_.arguments[next_ - 1];
}

int64_t CpuCall::integer() {
  const Argument& argument = next();
  if (argument.kind != Argument::kInteger) malformed();
  return invocation_[argument.extent];
}

int64_t CpuCall::size(int64_t limit) {
  const int64_t value = integer();
  if (value < 0 || value > limit) malformed();
  return value;
}

float CpuCall::real() {
  const Argument& argument = next();
  if (argument.kind != Argument::kReal) malformed();
  return argument.real;
}

Shape CpuCall::shape() {
  Shape shape{int(size(kMaxRank)), {}, 1};
  for (int axis = 0; axis < shape.rank; ++axis)
    shape.count = times(shape.count, shape.sizes[axis] = size());
  return shape;
}

bool CpuCall::absent() {
  if (next().kind == Argument::kNull) return true;
  --next_;
  return false;
}

// Also says how many items of the buffer lie before the pointer, and how many from it on.
char* CpuCall::pointer(int64_t item_bytes, int64_t& before, int64_t& after) {
  const Argument& argument = next();
  Buffer buffer{};
  if (argument.kind == Argument::kInput)
    buffer = invocation_.inputs[argument.slot];
  else if (argument.kind == Argument::kOutput)
    buffer = invocation_.outputs[argument.slot];
  else if (argument.kind == Argument::kWorkspace)
    buffer = {nullptr, workspace_[argument.slot], invocation_.workspace_bytes[argument.slot]};
  else
    malformed();
  // An empty view may start anywhere.
  const int64_t offset = invocation_[argument.extent];
  const bool inside = offset >= 0 && offset <= buffer.bytes;
  before = inside ? offset / item_bytes : 0;
  after = inside ? (buffer.bytes - offset) / item_bytes : 0;
  return inside ? buffer.data + offset : buffer.data;
}

void* CpuCall::dense(int64_t item_bytes, int64_t a, int64_t b, int64_t c) {
  int64_t before, after;
  char* data = pointer(item_bytes, before, after);
  if (times(times(a, b), c) > after) malformed();
  return data;
}

float* CpuCall::floats(int64_t a, int64_t b, int64_t c) {
  return static_cast<float*>(dense(sizeof(float), a, b, c));
}

const char* CpuCall::bytes(int64_t a, int64_t b, int64_t c) {
  return static_cast<const char*>(dense(1, a, b, c));
}

View CpuCall::view(int64_t item_bytes, const Shape& batch, int64_t rows, int64_t columns) {
  int64_t before, after;
  View view{pointer(item_bytes, before, after), {}, 0, 0};
  const bool empty = batch.count == 0 || rows == 0 || columns == 0;
  const auto stride = [&](int64_t size) {
    const int64_t step = integer();
    if (empty) return int64_t(0);
    (step < 0 ? before : after) -= times(step < 0 ? -step : step, size - 1);
    if (before < 0 || after < 1) malformed();
    return step;
  };
  for (int axis = 0; axis < batch.rank; ++axis) view.strides[axis] = stride(batch.sizes[axis]);
  view.row_stride = stride(rows);
  view.column_stride = stride(columns);
  return view;
}

View CpuCall::matrices(const Shape& batch, int64_t rows, int64_t columns) {
  const View found = view(sizeof(float), batch, rows, columns);
  if (found.column_stride != 1 && batch.count > 0 && rows > 0 && columns > 1) malformed();
  return found;
}

void CpuCall::parallel(int64_t count, void (*task)(void*, size_t), void* state) const {
  if (count == 1) task(state, 0);
  if (count > 1)
    ort::check(ort::KernelContext_ParallelFor(invocation_.context, task, count, 0, state));
}

int64_t core_count() {
  static const int64_t count = []() -> int64_t {
#ifdef __linux__
    if (cpu_set_t cores; sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
    return std::max(1u, std::thread::hardware_concurrency());
  }();
  return count;
}

void refuse_request(const char* format, ...) {
  char message[256];
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw GuardError(message);
}

void require(bool condition, const char* complaint) {
  if (!condition) throw KernelError(complaint);
}

}  // namespace fuseline::cpu

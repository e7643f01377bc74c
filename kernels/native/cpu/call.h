// What a CPU kernel is handed: its arguments, in order, and ORT's threads.
//
// Kernels are compiled once for each instruction set. So nothing here is inline, and kernels use
// no standard template: the linker might keep an AVX-512 copy for everyone.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fuseline {

class Invocation;
struct Argument;
struct Launch;

namespace cpu {

constexpr int kMaxRank = 12;

struct Shape {
  int rank;
  int64_t sizes[kMaxRank];
  int64_t count;
};

// Strides count elements: along the axes of a Shape, then along rows and columns.
struct View {
  char* data;
  int64_t strides[kMaxRank];
  int64_t row_stride, column_stride;
};

// Reads a launch's arguments. Each is checked, so a wrong program fails instead of reading or
// writing out of bounds.
class CpuCall {
 public:
  CpuCall(const Invocation& invocation, const Launch& launch, char* const* workspace);

  int64_t integer();
  int64_t size(int64_t limit = INT64_MAX);  // an integer from 0 to `limit`
  float real();
  Shape shape();  // a rank, then the sizes
  bool absent();  // takes the next argument if it is a null pointer

  // A pointer to a * b * c dense items.
  void* dense(int64_t item_bytes, int64_t a, int64_t b = 1, int64_t c = 1);
  float* floats(int64_t a, int64_t b = 1, int64_t c = 1);
  const char* bytes(int64_t a, int64_t b = 1, int64_t c = 1);
  // A pointer, then its strides over (*batch, rows, columns).
  View view(int64_t item_bytes, const Shape& batch, int64_t rows, int64_t columns);
  // Likewise, for floats whose rows are dense.
  View matrices(const Shape& batch, int64_t rows, int64_t columns);

  // Runs tasks 0 to count - 1. A thread tends to get neighbouring tasks. They must not throw.
  void parallel(int64_t count, void (*task)(void* state, size_t index), void* state) const;

 private:
  const Argument& next();
  char* pointer(int64_t item_bytes, int64_t& before, int64_t& after);
  [[noreturn]] void malformed() const;

  const Invocation& invocation_;
  const Launch& launch_;
  char* const* workspace_;
  size_t next_ = 0;
};

// The most threads that can run at once. ORT does not tell the size of its pool.
int64_t core_count();

// Throws a GuardError. The text is a printf format.
[[noreturn, gnu::format(printf, 1, 2)]] void refuse_request(const char* format, ...);
// Throws a KernelError unless the condition holds.
void require(bool condition, const char* complaint);

struct EntryPoint {
  const char* entry;
  void (*run)(CpuCall&);
};

}  // namespace cpu
}  // namespace fuseline

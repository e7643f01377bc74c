// One run of a program: its inputs checked, its extents evaluated and its outputs allocated.
#pragma once

#include "ort/api.h"
#include "program/program.h"

namespace fuseline {

// In the memory of the provider that runs the operator.
struct Buffer {
  const ort::OrtValue* value;
  char* data;
  int64_t bytes;
};

class Invocation {
 public:
  // Throws a GuardError if a type, an axis or a guard is not as the program says.
  Invocation(const Program& program, ort::OrtKernelContext* context);

  // Throws a GuardError if the extent overflowed, or divided by zero.
  int64_t operator[](Extent extent) const;

  ort::OrtKernelContext* const context;
  std::vector<Buffer> inputs;  // with the weights, without the witnesses
  std::vector<Buffer> outputs;
  const Bucket* bucket = nullptr;
  std::vector<int64_t> workspace_bytes;  // of each of the bucket's buffers; none is negative

 private:
  std::vector<int64_t> values_;
};

}  // namespace fuseline

// The C++ counterpart of fuseline_kernels/program.py, as operator.py encodes it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fuseline {

// An integer that is known at run time: an index into `Program::terms`.
enum class Extent : size_t {};

struct Term {
  enum Kind { kConstant, kAxis, kAdd, kMultiply, kDivide, kMinimum, kMaximum, kKinds } kind;
  int64_t a, b;  // a value; an input and its axis; or two earlier terms
};

struct Tensor {
  int type;  // ONNX's number for it
  int64_t item_bytes;
  std::vector<Extent> shape;
  std::string description;
};

struct Guard {
  Extent left, right;
  bool equal;  // left <= right otherwise
  std::string meaning;
};

struct TensorMap {
  static constexpr size_t kMaxRank = 5;
  struct Axis {
    Extent size, stride;  // the stride is in bytes
    int64_t box;
  };
  int data_type, swizzle;  // the CUDA driver's numbers
  std::vector<Axis> axes;  // innermost first
};

struct Argument {
  enum Kind { kNull, kInteger, kReal, kInput, kOutput, kWorkspace, kNonce, kKinds } kind;
  size_t slot;    // of a pointer; weights are counted among the inputs
  Extent extent;  // an integer's value, or a pointer's offset in bytes
  float real;
  std::optional<TensorMap> map;  // passed in place of the pointer at which its tensor starts
};

struct DeviceCode {
  size_t cubin;  // an index into `Program::cubins`
  std::array<Extent, 3> grid;
  int64_t block, shared_bytes;
  std::vector<int64_t> alignments;  // one for each argument
};

struct Launch {
  std::string entry;
  std::vector<Argument> arguments;
  std::optional<DeviceCode> code;
};

struct Bucket {
  std::optional<int64_t> max_rows;
  std::vector<Extent> workspace;
  std::vector<Launch> launches;
};

struct Program {
  std::vector<Term> terms;
  std::vector<Tensor> inputs;  // then the weights, then the witnesses
  size_t witnesses;            // how many of the last inputs are there only for their shapes
  std::vector<Tensor> outputs;
  Extent rows;
  std::vector<Guard> guards;
  std::vector<std::string> cubins;
  std::vector<Bucket> buckets;
  std::vector<size_t> updated;  // inputs that the launches write to
};

// Throws a KernelError unless every index in the program is in range.
Program decode(const std::vector<int64_t>& words, std::string_view bytes);

}  // namespace fuseline

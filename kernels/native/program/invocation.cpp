#include "program/invocation.h"

#include <algorithm>
#include <limits>

#include "ort/value.h"
#include "program/errors.h"

namespace fuseline {
namespace {

using Shape = std::vector<int64_t>;

// A term that overflows is an error only if it is read: it may belong to another bucket.
constexpr int64_t kUndefined = std::numeric_limits<int64_t>::min();
constexpr int64_t kMaxBytes = int64_t(1) << 48;  // leaves room to add sizes up unchecked

int64_t apply(Term::Kind kind, int64_t a, int64_t b) {
  if (a == kUndefined || b == kUndefined) return kUndefined;
  int64_t result;
  switch (kind) {
    case Term::kAdd:
      return __builtin_add_overflow(a, b, &result) ? kUndefined : result;
    case Term::kMultiply:
      return __builtin_mul_overflow(a, b, &result) ? kUndefined : result;
    case Term::kDivide:  // rounds down, as Python does
      return b == 0 ? kUndefined : a / b - (a % b != 0 && (a < 0) != (b < 0));
    case Term::kMinimum:
      return std::min(a, b);
    default:
      return std::max(a, b);
  }
}

std::string spell(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

[[noreturn]] void refuse(size_t input, const std::string& found, const Tensor& expected,
                         const std::string& detail = "") {
  throw GuardError("input " + std::to_string(input) + " has " + found + ", but the plan expects " +
                   expected.description + detail);
}

int64_t count_bytes(const Shape& shape, const Tensor& tensor) {
  int64_t bytes = tensor.item_bytes;
  for (int64_t size : shape) bytes = size < 0 ? kUndefined : apply(Term::kMultiply, bytes, size);
  if (bytes < 0 || bytes > kMaxBytes)
    throw GuardError(tensor.description + " can't have the shape " + spell(shape));
  return bytes;
}

}  // namespace

Invocation::Invocation(const Program& program, ort::OrtKernelContext* context) : context(context) {
  const Invocation& size = *this;
  const auto evaluate = [&](const Tensor& tensor) {
    Shape shape(tensor.shape.size());
    for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = size[tensor.shape[axis]];
    return shape;
  };

  std::vector<Shape> shapes(program.inputs.size());
  inputs.reserve(shapes.size());
  for (size_t i = 0; i < shapes.size(); ++i) {
    const ort::OrtValue* value;
    ort::check(ort::KernelContext_GetInput(context, i, &value));
    const Tensor& tensor = program.inputs[i];
    auto [type, shape] = ort::describe(value);
    if (type != tensor.type) refuse(i, "ONNX type " + std::to_string(type), tensor);
    if (shape.size() != tensor.shape.size()) refuse(i, "shape " + spell(shape), tensor);
    shapes[i] = std::move(shape);
    if (i + program.witnesses < shapes.size())
      inputs.push_back({value, ort::data(value), count_bytes(shapes[i], tensor)});
  }

  values_.reserve(program.terms.size());
  for (const auto& [kind, a, b] : program.terms)
    values_.push_back(kind == Term::kConstant ? a
                      : kind == Term::kAxis   ? shapes[a][b]
                                              : apply(kind, values_[a], values_[b]));

  // Guards go first, because they say why an axis is wrong.
  for (const Guard& guard : program.guards) {
    const int64_t left = size[guard.left], right = size[guard.right];
    if (guard.equal ? left != right : left > right)
      throw GuardError("expected " + guard.meaning + ", but " + std::to_string(left) +
                       (guard.equal ? " != " : " > ") + std::to_string(right));
  }
  for (size_t i = 0; i < shapes.size(); ++i)
    for (size_t axis = 0; axis < shapes[i].size(); ++axis)
      if (const Tensor& tensor = program.inputs[i]; shapes[i][axis] != size[tensor.shape[axis]])
        refuse(i, "shape " + spell(shapes[i]), tensor, ", here " + spell(evaluate(tensor)));

  const int64_t rows = size[program.rows];
  for (const Bucket& candidate : program.buckets)
    if (!bucket && rows <= candidate.max_rows.value_or(rows)) bucket = &candidate;
  if (!bucket) throw GuardError("no launch takes " + std::to_string(rows) + " rows");
  for (Extent extent : bucket->workspace) {
    if (size[extent] < 0 || size[extent] > kMaxBytes)
      throw GuardError("a workspace can't have " + std::to_string(size[extent]) + " bytes");
    workspace_bytes.push_back(size[extent]);
  }

  for (const Tensor& tensor : program.outputs) {
    const Shape shape = evaluate(tensor);
    const int64_t bytes = count_bytes(shape, tensor);
    ort::OrtValue* value;
    ort::check(
        ort::KernelContext_GetOutput(context, outputs.size(), shape.data(), shape.size(), &value));
    if (ort::describe(value).type != tensor.type)
      throw KernelError("the graph declares an output whose type differs from " +
                        tensor.description);
    outputs.push_back({value, ort::data(value), bytes});
  }
}

int64_t Invocation::operator[](Extent extent) const {
  const int64_t value = values_[size_t(extent)];
  if (value == kUndefined) throw GuardError("a size overflows, or divides by zero");
  return value;
}

}  // namespace fuseline

// Reading ORT's tensors.
#pragma once

#include <memory>
#include <vector>

#include "ort/api.h"
#include "program/errors.h"

namespace fuseline::ort {

struct Description {
  int type;
  std::vector<int64_t> shape;
};

inline Description describe(const OrtValue* value) {
  if (!value) throw KernelError("the node leaves out one of its program's tensors");
  OrtTensorTypeAndShapeInfo* info;
  check(GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> owner(
      info, ReleaseTensorTypeAndShapeInfo);
  ONNXTensorElementDataType type;
  size_t rank;
  check(GetTensorElementType(info, &type));
  check(GetDimensionsCount(info, &rank));
  std::vector<int64_t> shape(rank);
  check(GetDimensions(info, shape.data(), rank));
  return {type, std::move(shape)};
}

inline char* data(const OrtValue* value) {
  void* address;
  check(GetTensorMutableData(const_cast<OrtValue*>(value), &address));
  return static_cast<char*>(address);
}

}  // namespace fuseline::ort

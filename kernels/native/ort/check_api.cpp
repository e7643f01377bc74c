// Compiles only if api.h agrees with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#define FUSELINE_REAL_ORT_TYPES
#include "api.h"

namespace ours = fuseline::ort;

#define SAME_SLOT(index, result, name, ...)                              \
  static_assert(offsetof(OrtApi, name) == index * sizeof(void*), #name); \
  static_assert(std::is_convertible_v<decltype(ours::name), decltype(OrtApi::name)>, #name);
FUSELINE_ORT_SLOTS(SAME_SLOT)

#define SAME_MEMBER(Ours, Real, name)                                 \
  static_assert(offsetof(Ours, name) == offsetof(Real, name), #name); \
  static_assert(std::is_same_v<decltype(Ours::name), decltype(Real::name)>, #name);
#define SAME_FIELD(result, name, ...) SAME_MEMBER(ours::CustomOp, OrtCustomOp, name)
FUSELINE_ORT_OP_FIELDS(SAME_FIELD)
SAME_MEMBER(ours::CustomOp, OrtCustomOp, version)
SAME_MEMBER(ours::ApiBase, OrtApiBase, GetApi)
SAME_MEMBER(ours::ApiBase, OrtApiBase, GetVersionString)

static_assert(ours::kApiVersion <= ORT_API_VERSION);
static_assert(ours::kAnyType == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
static_assert(ours::kUint8 == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
static_assert(ours::kArenaAllocator == OrtArenaAllocator);
static_assert(ours::kVariadic == INPUT_OUTPUT_VARIADIC);
static_assert(ours::kFail == ORT_FAIL && ours::kInvalidArgument == ORT_INVALID_ARGUMENT);
static_assert(ours::kDefaultMemory == OrtMemTypeDefault);
static_assert(sizeof(ONNXTensorElementDataType) == sizeof(int) &&
              sizeof(OrtAllocatorType) == sizeof(int) && sizeof(OrtMemType) == sizeof(int) &&
              sizeof(OrtCustomOpInputOutputCharacteristic) == sizeof(int) &&
              sizeof(OrtErrorCode) == sizeof(int));

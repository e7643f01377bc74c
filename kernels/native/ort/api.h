// The part of ONNX Runtime's C interface that we use, declared here because no wheel ships its
// header. check_api.sh compares this file with the real one.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fuseline::ort {

#ifndef FUSELINE_REAL_ORT_TYPES
struct OrtAllocator;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtMemoryInfo;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;
enum ONNXTensorElementDataType : int;
enum OrtAllocatorType : int;
enum OrtCustomOpInputOutputCharacteristic : int;
enum OrtErrorCode : int;
enum OrtMemType : int;
struct OrtApi;
struct OrtCustomOp;
#endif

constexpr uint32_t kApiVersion = 18;
constexpr auto kAnyType = ONNXTensorElementDataType(0);
constexpr auto kUint8 = ONNXTensorElementDataType(2);
constexpr auto kArenaAllocator = OrtAllocatorType(1);
constexpr auto kVariadic = OrtCustomOpInputOutputCharacteristic(2);
constexpr auto kFail = OrtErrorCode(1);
constexpr auto kInvalidArgument = OrtErrorCode(2);
constexpr auto kDefaultMemory = OrtMemType(0);

// SLOT(index in the table, result, name, parameters...)
// clang-format off
#define FUSELINE_ORT_SLOTS(SLOT) \
  SLOT(0, OrtStatus*, CreateStatus, OrtErrorCode, const char*) \
  SLOT(2, const char*, GetErrorMessage, const OrtStatus*) \
  SLOT(26, OrtStatus*, CreateCustomOpDomain, const char*, OrtCustomOpDomain**) \
  SLOT(27, OrtStatus*, CustomOpDomain_Add, OrtCustomOpDomain*, const OrtCustomOp*) \
  SLOT(28, OrtStatus*, AddCustomOpDomain, OrtSessionOptions*, OrtCustomOpDomain*) \
  SLOT(51, OrtStatus*, GetTensorMutableData, OrtValue*, void**) \
  SLOT(60, OrtStatus*, GetTensorElementType, const OrtTensorTypeAndShapeInfo*, ONNXTensorElementDataType*) \
  SLOT(61, OrtStatus*, GetDimensionsCount, const OrtTensorTypeAndShapeInfo*, size_t*) \
  SLOT(62, OrtStatus*, GetDimensions, const OrtTensorTypeAndShapeInfo*, int64_t*, size_t) \
  SLOT(65, OrtStatus*, GetTensorTypeAndShape, const OrtValue*, OrtTensorTypeAndShapeInfo**) \
  SLOT(69, OrtStatus*, CreateCpuMemoryInfo, OrtAllocatorType, OrtMemType, OrtMemoryInfo**) \
  SLOT(72, OrtStatus*, MemoryInfoGetId, const OrtMemoryInfo*, int*) \
  SLOT(76, OrtStatus*, AllocatorFree, OrtAllocator*, void*) \
  SLOT(77, OrtStatus*, AllocatorGetInfo, const OrtAllocator*, const OrtMemoryInfo**) \
  SLOT(78, OrtStatus*, GetAllocatorWithDefaultOptions, OrtAllocator**) \
  SLOT(90, OrtStatus*, KernelContext_GetInput, const OrtKernelContext*, size_t, const OrtValue**) \
  SLOT(91, OrtStatus*, KernelContext_GetOutput, OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**) \
  SLOT(93, void, ReleaseStatus, OrtStatus*) \
  SLOT(96, void, ReleaseValue, OrtValue*) \
  SLOT(99, void, ReleaseTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo*) \
  SLOT(132, void, ReleaseAllocator, OrtAllocator*) \
  SLOT(163, OrtStatus*, KernelInfoGetAttributeArray_int64, const OrtKernelInfo*, const char*, int64_t*, size_t*) \
  SLOT(193, OrtStatus*, KernelContext_GetGPUComputeStream, const OrtKernelContext*, void**) \
  SLOT(230, OrtStatus*, KernelInfo_GetInputCount, const OrtKernelInfo*, size_t*) \
  SLOT(231, OrtStatus*, KernelInfo_GetOutputCount, const OrtKernelInfo*, size_t*) \
  SLOT(236, OrtStatus*, KernelInfoGetAttribute_tensor, const OrtKernelInfo*, const char*, OrtAllocator*, OrtValue**) \
  SLOT(253, OrtStatus*, KernelContext_GetAllocator, const OrtKernelContext*, const OrtMemoryInfo*, OrtAllocator**) \
  SLOT(274, OrtStatus*, KernelContext_ParallelFor, const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*) \
  SLOT(277, OrtStatus*, KernelContext_GetScratchBuffer, const OrtKernelContext*, const OrtMemoryInfo*, size_t, void**) \
  SLOT(278, OrtStatus*, KernelInfoGetAllocator, const OrtKernelInfo*, OrtMemType, OrtAllocator**)

// FIELD(result, name, parameters...), in the order of OrtCustomOp.
#define FUSELINE_ORT_OP_FIELDS(FIELD) \
  FIELD(void*, CreateKernel, const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*) \
  FIELD(const char*, GetName, const OrtCustomOp*) \
  FIELD(const char*, GetExecutionProviderType, const OrtCustomOp*) \
  FIELD(ONNXTensorElementDataType, GetInputType, const OrtCustomOp*, size_t) \
  FIELD(size_t, GetInputTypeCount, const OrtCustomOp*) \
  FIELD(ONNXTensorElementDataType, GetOutputType, const OrtCustomOp*, size_t) \
  FIELD(size_t, GetOutputTypeCount, const OrtCustomOp*) \
  FIELD(void, KernelCompute, void*, OrtKernelContext*) \
  FIELD(void, KernelDestroy, void*) \
  FIELD(OrtCustomOpInputOutputCharacteristic, GetInputCharacteristic, const OrtCustomOp*, size_t) \
  FIELD(OrtCustomOpInputOutputCharacteristic, GetOutputCharacteristic, const OrtCustomOp*, size_t) \
  FIELD(OrtMemType, GetInputMemoryType, const OrtCustomOp*, size_t) \
  FIELD(int, GetVariadicInputMinArity, const OrtCustomOp*) \
  FIELD(int, GetVariadicInputHomogeneity, const OrtCustomOp*) \
  FIELD(int, GetVariadicOutputMinArity, const OrtCustomOp*) \
  FIELD(int, GetVariadicOutputHomogeneity, const OrtCustomOp*) \
  FIELD(OrtStatus*, CreateKernelV2, const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*, void**) \
  FIELD(OrtStatus*, KernelComputeV2, void*, OrtKernelContext*) \
  FIELD(OrtStatus*, InferOutputShapeFn, const OrtCustomOp*, OrtShapeInferContext*) \
  FIELD(int, GetStartVersion, const OrtCustomOp*) \
  FIELD(int, GetEndVersion, const OrtCustomOp*) \
  FIELD(size_t, GetMayInplace, int**, int**) \
  FIELD(void, ReleaseMayInplace, int*, int*) \
  FIELD(size_t, GetAliasMap, int**, int**) \
  FIELD(void, ReleaseAliasMap, int*, int*)
// clang-format on

struct ApiBase {
  const OrtApi* (*GetApi)(uint32_t) noexcept;
  const char* (*GetVersionString)() noexcept;
};

struct CustomOp {
  uint32_t version;
#define FUSELINE_FIELD(result, name, ...) result (*name)(__VA_ARGS__);
  FUSELINE_ORT_OP_FIELDS(FUSELINE_FIELD)
#undef FUSELINE_FIELD
};

// Each slot is a global of its own name, which `bind` sets.
#define FUSELINE_SLOT(index, result, name, ...) inline result (*name)(__VA_ARGS__) noexcept;
FUSELINE_ORT_SLOTS(FUSELINE_SLOT)
#undef FUSELINE_SLOT

void bind(const OrtApi* table);

// Throws a KernelError unless the status is null.
void check(OrtStatus* status);

}  // namespace fuseline::ort

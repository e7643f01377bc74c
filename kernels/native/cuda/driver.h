// The part of the CUDA driver that we use. The library is opened when the first CUDA kernel is
// created, so that ours loads on hosts that have none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace fuseline::cuda {

#ifndef FUSELINE_REAL_CUDA_TYPES
enum CUresult : int;
enum CUfunction_attribute : int;
enum CUtensorMapDataType : int;
enum CUtensorMapInterleave : int;
enum CUtensorMapSwizzle : int;
enum CUtensorMapL2promotion : int;
enum CUtensorMapFloatOOBfill : int;
struct alignas(64) CUtensorMap {
  uint64_t opaque[16];
};
using CUdevice = int;
using CUdeviceptr = unsigned long long;
using CUcontext = struct Context*;
using CUfunction = struct Function*;
using CUmodule = struct LoadedImage*;
using CUstream = struct Stream*;
#endif

constexpr auto kMaxDynamicSharedBytes = CUfunction_attribute(8);
constexpr auto kNoInterleave = CUtensorMapInterleave(0);
constexpr auto kFetch128Bytes = CUtensorMapL2promotion(2);
constexpr auto kFillWithZeros = CUtensorMapFloatOOBfill(0);

// CALL(exported name, parameters...). The names without _v2 are older calls with other types.
// clang-format off
#define FUSELINE_CUDA_CALLS(CALL) \
  CALL(cuInit, unsigned) \
  CALL(cuGetErrorString, CUresult, const char**) \
  CALL(cuDeviceGet, CUdevice*, int) \
  CALL(cuDevicePrimaryCtxRetain, CUcontext*, CUdevice) \
  CALL(cuCtxGetCurrent, CUcontext*) \
  CALL(cuCtxGetDevice, CUdevice*) \
  CALL(cuCtxPushCurrent_v2, CUcontext) \
  CALL(cuCtxPopCurrent_v2, CUcontext*) \
  CALL(cuModuleLoadData, CUmodule*, const void*) \
  CALL(cuModuleUnload, CUmodule) \
  CALL(cuModuleGetFunction, CUfunction*, CUmodule, const char*) \
  CALL(cuFuncSetAttribute, CUfunction, CUfunction_attribute, int) \
  CALL(cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream, void**, void**) \
  CALL(cuTensorMapEncodeTiled, CUtensorMap*, CUtensorMapDataType, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*, const uint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) \
  CALL(cuStreamSynchronize, CUstream) \
  CALL(cuMemAlloc_v2, CUdeviceptr*, size_t) \
  CALL(cuMemFree_v2, CUdeviceptr) \
  CALL(cuMemsetD8_v2, CUdeviceptr, unsigned char, size_t) \
  CALL(cuMemcpyHtoD_v2, CUdeviceptr, const void*, size_t) \
  CALL(cuMemcpyDtoH_v2, void*, CUdeviceptr, size_t)
// clang-format on

struct Driver {
  // libcuda.so.1, or the library that FUSELINE_CUDA_DRIVER names. It is never closed.
  static const Driver& open();

  // Throws a KernelError that says what was being done, unless it succeeded.
  void check(CUresult result, const char* doing, const std::string& subject = {}) const;

#define FUSELINE_CALL(name, ...) CUresult (*name)(__VA_ARGS__);
  FUSELINE_CUDA_CALLS(FUSELINE_CALL)
#undef FUSELINE_CALL
};

}  // namespace fuseline::cuda

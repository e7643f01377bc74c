// The driver's face: NVIDIA's own prototypes, each handed on to driver.py. cuda.h renames some of
// them, so the exports are those of a real driver.
#include <cuda.h>

#include <type_traits>

#include "forward.h"

// The launcher declares the driver for itself; this holds that against the real header.
#define FUSELINE_REAL_CUDA_TYPES
#include "cuda/driver.h"
#define SAME_TYPE(name, ...) static_assert(std::is_same_v<decltype(name), CUresult(__VA_ARGS__)>);
FUSELINE_CUDA_CALLS(SAME_TYPE)
static_assert(fuseline::cuda::kMaxDynamicSharedBytes ==
              CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(fuseline::cuda::kNoInterleave == CU_TENSOR_MAP_INTERLEAVE_NONE);
static_assert(fuseline::cuda::kFetch128Bytes == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
static_assert(fuseline::cuda::kFillWithZeros == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
static_assert(sizeof(CUtensorMap) == 128);

// The numbers that the back end's calls.py and tensor_maps.py use.
static_assert(CU_TENSOR_MAP_DATA_TYPE_UINT8 == 0 && CU_TENSOR_MAP_DATA_TYPE_INT32 == 3);
static_assert(CU_TENSOR_MAP_DATA_TYPE_INT64 == 5 && CU_TENSOR_MAP_DATA_TYPE_FLOAT16 == 6);
static_assert(CU_TENSOR_MAP_DATA_TYPE_FLOAT32 == 7 && CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 == 9);
static_assert(CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 == 11 && CU_TENSOR_MAP_SWIZZLE_128B == 3);

// The numbers that driver.py, the back end's device.py and the benchmark use.
static_assert(CU_STREAM_CAPTURE_MODE_RELAXED == 2);
static_assert(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT == 16);
static_assert(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR == 75);
static_assert(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR == 76);
static_assert(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN == 97);

// clang-format off
CUresult cuInit(unsigned a) FORWARD(a)
CUresult cuGetErrorString(CUresult a, const char** b) FORWARD(a, b)
CUresult cuDriverGetVersion(int* a) FORWARD(a)
CUresult cuDeviceGetCount(int* a) FORWARD(a)
CUresult cuDeviceGet(CUdevice* a, int b) FORWARD(a, b)
CUresult cuDeviceGetName(char* a, int b, CUdevice c) FORWARD(a, b, c)
CUresult cuDeviceGetAttribute(int* a, CUdevice_attribute b, CUdevice c) FORWARD(a, b, c)
CUresult cuDevicePrimaryCtxRetain(CUcontext* a, CUdevice b) FORWARD(a, b)
CUresult cuCtxGetCurrent(CUcontext* a) FORWARD(a)
CUresult cuCtxSetCurrent(CUcontext a) FORWARD(a)
CUresult cuCtxGetDevice(CUdevice* a) FORWARD(a)
CUresult cuCtxPushCurrent(CUcontext a) FORWARD(a)
CUresult cuCtxPopCurrent(CUcontext* a) FORWARD(a)
CUresult cuModuleLoadData(CUmodule* a, const void* b) FORWARD(a, b)
CUresult cuModuleUnload(CUmodule a) FORWARD(a)
CUresult cuModuleGetFunction(CUfunction* a, CUmodule b, const char* c) FORWARD(a, b, c)
CUresult cuFuncSetAttribute(CUfunction a, CUfunction_attribute b, int c) FORWARD(a, b, c)
CUresult cuStreamCreate(CUstream* a, unsigned b) FORWARD(a, b)
CUresult cuStreamDestroy(CUstream a) FORWARD(a)
CUresult cuStreamSynchronize(CUstream a) FORWARD(a)
CUresult cuStreamBeginCapture(CUstream a, CUstreamCaptureMode b) FORWARD(a, b)
CUresult cuStreamEndCapture(CUstream a, CUgraph* b) FORWARD(a, b)
CUresult cuGraphInstantiateWithFlags(CUgraphExec* a, CUgraph b, unsigned long long c) FORWARD(a, b, c)
CUresult cuGraphLaunch(CUgraphExec a, CUstream b) FORWARD(a, b)
CUresult cuGraphDestroy(CUgraph a) FORWARD(a)
CUresult cuGraphExecDestroy(CUgraphExec a) FORWARD(a)
CUresult cuMemcpyDtoDAsync(CUdeviceptr a, CUdeviceptr b, size_t c, CUstream d) FORWARD(a, b, c, d)
CUresult cuMemAlloc(CUdeviceptr* a, size_t b) FORWARD(a, b)
CUresult cuMemFree(CUdeviceptr a) FORWARD(a)
CUresult cuMemsetD8(CUdeviceptr a, unsigned char b, size_t c) FORWARD(a, b, c)
CUresult cuMemcpyHtoD(CUdeviceptr a, const void* b, size_t c) FORWARD(a, b, c)
CUresult cuMemcpyDtoH(void* a, CUdeviceptr b, size_t c) FORWARD(a, b, c)
CUresult cuGetErrorName(CUresult a, const char** b) FORWARD(a, b)
CUresult cuDeviceTotalMem(size_t* a, CUdevice b) FORWARD(a, b)
CUresult cuDevicePrimaryCtxRelease(CUdevice a) FORWARD(a)
CUresult cuCtxSynchronize() { return forward(__func__); }
CUresult cuStreamWaitEvent(CUstream a, CUevent b, unsigned c) FORWARD(a, b, c)
CUresult cuStreamIsCapturing(CUstream a, CUstreamCaptureStatus* b) FORWARD(a, b)
CUresult cuEventCreate(CUevent* a, unsigned b) FORWARD(a, b)
CUresult cuEventRecord(CUevent a, CUstream b) FORWARD(a, b)
CUresult cuEventSynchronize(CUevent a) FORWARD(a)
CUresult cuEventElapsedTime(float* a, CUevent b, CUevent c) FORWARD(a, b, c)
CUresult cuLaunchHostFunc(CUstream a, CUhostFn b, void* c) FORWARD(a, b, c)
CUresult cuEventDestroy(CUevent a) FORWARD(a)
CUresult cuMemGetInfo(size_t* a, size_t* b) FORWARD(a, b)
CUresult cuMemHostAlloc(void** a, size_t b, unsigned c) FORWARD(a, b, c)
CUresult cuMemFreeHost(void* a) FORWARD(a)
CUresult cuMemHostRegister(void* a, size_t b, unsigned c) FORWARD(a, b, c)
CUresult cuMemHostUnregister(void* a) FORWARD(a)
CUresult cuMemsetD8Async(CUdeviceptr a, unsigned char b, size_t c, CUstream d) FORWARD(a, b, c, d)
CUresult cuMemcpyDtoD(CUdeviceptr a, CUdeviceptr b, size_t c) FORWARD(a, b, c)
CUresult cuMemcpyHtoDAsync(CUdeviceptr a, const void* b, size_t c, CUstream d) FORWARD(a, b, c, d)
CUresult cuMemcpyDtoHAsync(void* a, CUdeviceptr b, size_t c, CUstream d) FORWARD(a, b, c, d)
CUresult cuTensorMapEncodeTiled(CUtensorMap* a, CUtensorMapDataType b, cuuint32_t c, void* d, const cuuint64_t* e, const cuuint64_t* f, const cuuint32_t* g, const cuuint32_t* h, CUtensorMapInterleave i, CUtensorMapSwizzle j, CUtensorMapL2promotion k, CUtensorMapFloatOOBfill l) FORWARD(a, b, c, d, e, f, g, h, i, j, k, l)
CUresult cuLaunchKernel(CUfunction a, unsigned b, unsigned c, unsigned d, unsigned e, unsigned f,
                        unsigned g, unsigned h, CUstream i, void** j, void** k)
    FORWARD(a, b, c, d, e, f, g, h, i, j, k)
    // clang-format on

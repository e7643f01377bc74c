// The runtime's face: NVIDIA's own prototypes, each handed on to runtime.py.
#include <cuda_runtime_api.h>

#include <map>

#include "forward.h"

// The header is CUDA 12's. CUDA 13 dropped this suffix.
#undef cudaGetDeviceProperties

namespace {

// Filled as ORT's provider loads, and only read after that.
auto& kernel_names = *new std::map<const void*, const char*>;

// The card has no machine code for any kernel that was compiled into ORT.
cudaError_t ort_kernel(const void* function) {
  const auto found = kernel_names.find(function);
  return forward("ortKernel", found == kernel_names.end() ? "a kernel" : found->second);
}

const char* text(const char* kind, cudaError_t error) {
  const char* found = error == cudaSuccess ? "no error" : "unrecognized error code";
  if (error != cudaSuccess) forward(kind, error, &found);
  return found;
}

cudaError_t last_error(bool forget) {
  cudaError_t error = cudaSuccess;
  forward("lastError", &error, forget);
  return error;
}

}  // namespace

// clang-format off
extern "C" {
void** __cudaRegisterFatBinary(void*) { static void* handle; return &handle; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, ...) {}
void __cudaRegisterFunction(void**, const char* function, char*, const char* name, ...) { kernel_names[function] = name; }
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, void*) { return 0; }
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*) { return cudaSuccess; }
cudaError_t __cudaGetKernel(const void** kernel, const void* function) { *kernel = function; return cudaSuccess; }
cudaError_t __cudaLaunchKernel(const void* a, dim3, dim3, void**, size_t, cudaStream_t) { return ort_kernel(a); }
cudaError_t cudaGetDeviceProperties(void* a, int b) FORWARD(a, b)
}

cudaError_t cudaLaunchKernel(const void* a, dim3, dim3, void**, size_t, cudaStream_t) { return ort_kernel(a); }
cudaError_t cudaLaunchCooperativeKernel(const void* a, dim3, dim3, void**, size_t, cudaStream_t) { return ort_kernel(a); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void* a, void**) { return ort_kernel(a); }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* a) { return ort_kernel(a); }
cudaError_t cudaFuncSetAttribute(const void* a, cudaFuncAttribute, int) { return ort_kernel(a); }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int*, const void* a, int, size_t, unsigned) { return ort_kernel(a); }

const char* cudaGetErrorName(cudaError_t a) { return text("errorName", a); }
const char* cudaGetErrorString(cudaError_t a) { return text("errorText", a); }
cudaError_t cudaGetLastError() { return last_error(true); }
cudaError_t cudaPeekAtLastError() { return last_error(false); }

cudaError_t cudaDriverGetVersion(int* a) FORWARD(a)
cudaError_t cudaRuntimeGetVersion(int* a) FORWARD(a)
cudaError_t cudaGetDeviceCount(int* a) FORWARD(a)
cudaError_t cudaGetDevice(int* a) FORWARD(a)
cudaError_t cudaSetDevice(int a) FORWARD(a)
cudaError_t cudaDeviceGetAttribute(int* a, cudaDeviceAttr b, int c) FORWARD(a, b, c)
cudaError_t cudaDeviceSynchronize() { return forward(__func__); }
cudaError_t cudaStreamCreate(cudaStream_t* a) FORWARD(a)
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* a, unsigned b) FORWARD(a, b)
cudaError_t cudaStreamDestroy(cudaStream_t a) FORWARD(a)
cudaError_t cudaStreamQuery(cudaStream_t a) FORWARD(a)
cudaError_t cudaStreamSynchronize(cudaStream_t a) FORWARD(a)
cudaError_t cudaStreamWaitEvent(cudaStream_t a, cudaEvent_t b, unsigned c) FORWARD(a, b, c)
cudaError_t cudaStreamBeginCapture(cudaStream_t a, cudaStreamCaptureMode b) FORWARD(a, b)
cudaError_t cudaStreamIsCapturing(cudaStream_t a, cudaStreamCaptureStatus* b) FORWARD(a, b)
cudaError_t cudaStreamEndCapture(cudaStream_t a, cudaGraph_t* b) FORWARD(a, b)
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* a, cudaGraph_t b, unsigned long long c) FORWARD(a, b, c)
cudaError_t cudaGraphLaunch(cudaGraphExec_t a, cudaStream_t b) FORWARD(a, b)
cudaError_t cudaGraphDestroy(cudaGraph_t a) FORWARD(a)
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t a) FORWARD(a)
cudaError_t cudaEventCreate(cudaEvent_t* a) FORWARD(a)
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* a, unsigned b) FORWARD(a, b)
cudaError_t cudaEventRecord(cudaEvent_t a, cudaStream_t b) FORWARD(a, b)
cudaError_t cudaEventQuery(cudaEvent_t a) FORWARD(a)
cudaError_t cudaEventSynchronize(cudaEvent_t a) FORWARD(a)
cudaError_t cudaEventElapsedTime(float* a, cudaEvent_t b, cudaEvent_t c) FORWARD(a, b, c)
cudaError_t cudaEventDestroy(cudaEvent_t a) FORWARD(a)
cudaError_t cudaMemGetInfo(size_t* a, size_t* b) FORWARD(a, b)
cudaError_t cudaMalloc(void** a, size_t b) FORWARD(a, b)
cudaError_t cudaFree(void* a) FORWARD(a)
cudaError_t cudaMallocHost(void** a, size_t b) FORWARD(a, b)
cudaError_t cudaHostAlloc(void** a, size_t b, unsigned c) FORWARD(a, b, c)
cudaError_t cudaFreeHost(void* a) FORWARD(a)
cudaError_t cudaHostRegister(void* a, size_t b, unsigned c) FORWARD(a, b, c)
cudaError_t cudaHostUnregister(void* a) FORWARD(a)
cudaError_t cudaMemset(void* a, int b, size_t c) FORWARD(a, b, c)
cudaError_t cudaMemsetAsync(void* a, int b, size_t c, cudaStream_t d) FORWARD(a, b, c, d)
cudaError_t cudaMemcpy(void* a, const void* b, size_t c, cudaMemcpyKind d) FORWARD(a, b, c, d)
cudaError_t cudaMemcpyAsync(void* a, const void* b, size_t c, cudaMemcpyKind d, cudaStream_t e) FORWARD(a, b, c, d, e)

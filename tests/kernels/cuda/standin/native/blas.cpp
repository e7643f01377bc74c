// cuBLAS and cuBLASLt. ORT makes their handles for every stream, but nothing can be computed.

namespace {
struct Handle {
  void* stream = nullptr;
  int math_mode = 0;
};
}  // namespace

// clang-format off
extern "C" {
int cublasCreate_v2(void** handle) { *handle = new Handle; return 0; }
int cublasDestroy_v2(void* handle) { delete static_cast<Handle*>(handle); return 0; }
int cublasLtCreate(void** handle) { return cublasCreate_v2(handle); }
int cublasLtDestroy(void* handle) { return cublasDestroy_v2(handle); }
int cublasSetStream_v2(void* handle, void* stream) { static_cast<Handle*>(handle)->stream = stream; return 0; }
int cublasSetMathMode(void* handle, int mode) { static_cast<Handle*>(handle)->math_mode = mode; return 0; }
int cublasGetMathMode(void* handle, int* mode) { *mode = static_cast<Handle*>(handle)->math_mode; return 0; }
const char* cublasGetStatusName(int) { return "CUBLAS_STATUS_NOT_SUPPORTED"; }
const char* cublasGetStatusString(int) { return "the requested functionality is not supported"; }
}

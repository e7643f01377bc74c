#include "forward.h"

#include <cuda.h>

#include <cstdio>
#include <cstring>

// Weak, because a program that is not Python may inherit LD_PRELOAD.
extern "C" {
__attribute__((weak)) int Py_IsInitialized();
__attribute__((weak)) int PyGILState_Ensure();
__attribute__((weak)) void PyGILState_Release(int);
__attribute__((weak)) int PyRun_SimpleString(const char*);

int (*standin_dispatch)(const char* name, const uint64_t* words, int count);
}

namespace {

void connect() {
  char code[4096];
  std::snprintf(code, sizeof code,
                "__import__('sys').path.append(r'%s'); __import__('importlib').import_module("
                "'tests.kernels.cuda.standin.dispatch').connect(%p)",
                ROOT, static_cast<void*>(&standin_dispatch));
  const int state = PyGILState_Ensure();
  PyRun_SimpleString(code);
  PyGILState_Release(state);
}

}  // namespace

int forward_words(const char* name, const uint64_t* words, int count) {
  if (!Py_IsInitialized || !Py_IsInitialized()) {
    // Python destroys the last sessions after it has stopped taking calls. The card is gone by
    // then, with all that they release, and ORT aborts if a release fails.
    const bool releases = std::strstr(name, "Free") || std::strstr(name, "Destroy") ||
                          std::strstr(name, "Synchronize") || std::strstr(name, "SetDevice");
    return releases ? CUDA_SUCCESS : CUDA_ERROR_DEINITIALIZED;
  }
  if (!standin_dispatch) connect();
  return standin_dispatch ? standin_dispatch(name, words, count) : CUDA_ERROR_NO_DEVICE;
}

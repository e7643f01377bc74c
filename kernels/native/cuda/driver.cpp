#include "cuda/driver.h"

#include <dlfcn.h>

#include <cstdlib>
#include <map>
#include <mutex>

#include "program/errors.h"

namespace fuseline::cuda {
namespace {

Driver load(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library)
    throw KernelError(std::string("the NVIDIA driver could not be loaded (") + dlerror() +
                      "); this model was planned for CUDA");
  Driver driver;
#define FUSELINE_CALL(name, ...)                                                \
  driver.name = reinterpret_cast<decltype(driver.name)>(dlsym(library, #name)); \
  if (!driver.name) throw KernelError(path + " is not a CUDA driver: it lacks " #name);
  FUSELINE_CUDA_CALLS(FUSELINE_CALL)
#undef FUSELINE_CALL
  driver.check(driver.cuInit(0), "starting the driver");
  return driver;
}

}  // namespace

const Driver& Driver::open() {
  // Leaked, because sessions may be destroyed after the statics are.
  static auto& drivers = *new std::map<std::string, Driver>;
  static std::mutex mutex;
  const char* named = std::getenv("FUSELINE_CUDA_DRIVER");
  const std::string path = named && *named ? named : "libcuda.so.1";
  const std::lock_guard lock(mutex);
  const auto found = drivers.find(path);
  return found != drivers.end() ? found->second : drivers[path] = load(path);
}

void Driver::check(CUresult result, const char* doing, const std::string& subject) const {
  if (result == 0) return;
  const char* cause = nullptr;
  cuGetErrorString(result, &cause);
  throw KernelError(doing + (subject.empty() ? "" : " " + subject) +
                    " failed: " + (cause ? cause : "unknown error") + " (CUDA error " +
                    std::to_string(result) + ")");
}

}  // namespace fuseline::cuda

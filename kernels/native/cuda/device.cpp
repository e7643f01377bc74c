#include "cuda/device.h"

#include <iterator>

#include "program/errors.h"

namespace fuseline::cuda {

constexpr int kSharedBytesWithoutAsking = 48 * 1024;

Device& Device::of(const Driver& driver, CUdevice device) {
  // Kept for good, with their contexts: to make one again would take most of a second.
  static auto& devices = *new std::map<std::pair<const Driver*, CUdevice>, Device*>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  Device*& known = devices[{&driver, device}];
  if (!known) {
    CUcontext context;
    driver.check(driver.cuDevicePrimaryCtxRetain(&context, device), "opening the card");
    known = new Device(driver, context);
  }
  return *known;
}

Device& Device::numbered(int ordinal) {
  const Driver& driver = Driver::open();
  CUdevice device;
  driver.check(driver.cuDeviceGet(&device, ordinal), "finding device", std::to_string(ordinal));
  return of(driver, device);
}

Device& Device::current() {
  const Driver& driver = Driver::open();
  CUcontext context;
  driver.check(driver.cuCtxGetCurrent(&context), "reading the current context");
  if (!context) return numbered(0);
  CUdevice device;
  driver.check(driver.cuCtxGetDevice(&device), "reading the current device");
  return of(driver, device);
}

std::shared_ptr<Module> Device::load(const std::string& cubin) {
  const std::lock_guard lock(mutex_);
  if (const auto found = modules_.find(cubin); found != modules_.end())
    if (auto module = found->second.lock()) return module;
  for (auto entry = modules_.begin(); entry != modules_.end();)
    entry = entry->second.expired() ? modules_.erase(entry) : std::next(entry);
  auto module = std::make_shared<Module>(*this, cubin);
  modules_[cubin] = module;
  return module;
}

Current::Current(const Device& device) : driver_(device.driver) {
  CUcontext before;
  driver_.check(driver_.cuCtxGetCurrent(&before), "reading the current context");
  pushed_ = before != device.context;
  if (pushed_) driver_.check(driver_.cuCtxPushCurrent_v2(device.context), "entering the context");
}

Current::~Current() {
  CUcontext popped;
  if (pushed_) driver_.cuCtxPopCurrent_v2(&popped);
}

Module::Module(const Device& device, const std::string& cubin) : device_(device) {
  // Given anything else, the driver would try to compile it as PTX.
  if (cubin.compare(0, 4, "\177ELF") != 0) throw KernelError("the program's code is not a cubin");
  const Current current(device);
  device.driver.check(device.driver.cuModuleLoadData(&handle_, cubin.data()), "loading a cubin");
}

Module::~Module() {
  try {
    const Current current(device_);
    device_.driver.cuModuleUnload(handle_);
  } catch (const KernelError&) {
    // The driver has shut down, and its modules went with it.
  }
}

CUfunction Module::function(const std::string& entry, int shared_bytes) const {
  const Driver& driver = device_.driver;
  const Current current(device_);
  CUfunction function;
  driver.check(driver.cuModuleGetFunction(&function, handle_, entry.c_str()), "loading", entry);
  if (shared_bytes > kSharedBytesWithoutAsking)
    driver.check(driver.cuFuncSetAttribute(function, kMaxDynamicSharedBytes, shared_bytes),
                 "reserving shared memory for", entry);
  return function;
}

}  // namespace fuseline::cuda

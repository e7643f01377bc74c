// A card's primary context, and the modules loaded into it.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "cuda/driver.h"

namespace fuseline::cuda {

class Module;

// ORT uses the CUDA runtime, so its streams and memory belong to the primary context too.
class Device {
 public:
  static Device& numbered(int ordinal);
  static Device& current();  // the calling thread's, or the first card if it has none

  // The layers of a model repeat, so nodes with equal cubins share one module.
  std::shared_ptr<Module> load(const std::string& cubin);

  const Driver& driver;
  const CUcontext context;

 private:
  Device(const Driver& driver, CUcontext context) : driver(driver), context(context) {}
  static Device& of(const Driver& driver, CUdevice device);

  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<Module>> modules_;
};

// Makes the device's context current, and then gives the thread back the one it had. ORT may run a
// kernel on a thread that has none, or that of another card.
class Current {
 public:
  explicit Current(const Device& device);
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current();

 private:
  const Driver& driver_;
  bool pushed_;
};

class Module {
 public:
  Module(const Device& device, const std::string& cubin);
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  ~Module();

  // Loaded, even where the driver is lazy, and allowed this much shared memory.
  CUfunction function(const std::string& entry, int shared_bytes) const;

 private:
  const Device& device_;
  CUmodule handle_;
};

}  // namespace fuseline::cuda

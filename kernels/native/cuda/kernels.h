// A program's launches on one device: all that the direct and the staged mode have in common.
#pragma once

#include <unordered_map>
#include <vector>

#include "cuda/device.h"
#include "program/invocation.h"

namespace fuseline::cuda {

// Where one run's tensors and buffers are on the device.
struct Addresses {
  std::vector<CUdeviceptr> inputs, outputs, workspace;
};

class Kernels {
 public:
  // Loads everything, so that starting loads nothing.
  Kernels(const Program& program, Device& device);

  // Needs the device's context to be current. It neither waits nor allocates from the driver.
  void start(const Invocation& invocation, const Addresses& addresses, CUstream stream) const;

  const Device& device;

 private:
  std::vector<std::shared_ptr<Module>> modules_;
  std::unordered_map<const Launch*, CUfunction> functions_;
};

}  // namespace fuseline::cuda

// The staged launcher checks kernels with a CPU-only ORT: each run copies to the card and back.
#include "cuda/kernels.h"
#include "launcher.h"

namespace fuseline {
namespace {

using namespace cuda;

// One allocation for each buffer, so that a memory checker sees an overrun.
class Allocations {
 public:
  explicit Allocations(const Driver& driver) : driver_(driver) {}
  Allocations(const Allocations&) = delete;
  Allocations& operator=(const Allocations&) = delete;

  ~Allocations() {
    for (const CUdeviceptr address : held_) driver_.cuMemFree_v2(address);
  }

  CUdeviceptr copy_of(const Buffer& buffer) {
    const CUdeviceptr address = allocate(buffer.bytes);
    if (address)
      driver_.check(driver_.cuMemcpyHtoD_v2(address, buffer.data, buffer.bytes), "copying in");
    return address;
  }

  // A buffer full of NaN, so that an earlier run's result can't hide what a kernel fails to write.
  CUdeviceptr blank(int64_t bytes) {
    const CUdeviceptr address = allocate(bytes);
    if (address) driver_.check(driver_.cuMemsetD8_v2(address, 0xFF, bytes), "filling a buffer");
    return address;
  }

 private:
  CUdeviceptr allocate(int64_t bytes) {
    CUdeviceptr address = 0;
    if (!bytes) return address;
    driver_.check(driver_.cuMemAlloc_v2(&address, bytes), "allocating memory");
    return held_.emplace_back(address);
  }

  const Driver& driver_;
  std::vector<CUdeviceptr> held_;
};

class StagedLauncher final : public Launcher {
 public:
  explicit StagedLauncher(const Program& program)
      : kernels_(program, Device::current()), updated_(program.updated) {}

  void run(const Invocation& invocation) const override {
    const Driver& driver = kernels_.device.driver;
    const Current current(kernels_.device);
    Allocations memory(driver);
    Addresses addresses;
    for (const Buffer& input : invocation.inputs) addresses.inputs.push_back(memory.copy_of(input));
    for (const Buffer& output : invocation.outputs)
      addresses.outputs.push_back(memory.blank(output.bytes));
    for (const int64_t bytes : invocation.workspace_bytes)
      addresses.workspace.push_back(memory.blank(bytes));

    // The copies may still be under way, and only the default stream is ordered after them.
    kernels_.start(invocation, addresses, nullptr);
    driver.check(driver.cuStreamSynchronize(nullptr), "running the kernels");
    const auto copy_out = [&](const Buffer& to, CUdeviceptr from) {
      if (to.bytes) driver.check(driver.cuMemcpyDtoH_v2(to.data, from, to.bytes), "copying out");
    };
    for (size_t i = 0; i < addresses.outputs.size(); ++i)
      copy_out(invocation.outputs[i], addresses.outputs[i]);
    for (const size_t i : updated_) copy_out(invocation.inputs[i], addresses.inputs[i]);
  }

 private:
  const Kernels kernels_;
  const std::vector<size_t>& updated_;
};

}  // namespace

std::unique_ptr<Launcher> make_staged_launcher(const Program& program) {
  return std::make_unique<StagedLauncher>(program);
}

}  // namespace fuseline

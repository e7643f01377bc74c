// The direct launcher, which serves models: on ORT's CUDA provider, with its memory and its stream.
#include "cuda/kernels.h"
#include "launcher.h"
#include "ort/scratch.h"

namespace fuseline {
namespace {

using namespace cuda;

constexpr int64_t kBufferAlignment = 256;

// The memory of the provider that a node is on, which says what card that is.
class ProviderMemory {
 public:
  explicit ProviderMemory(const ort::OrtKernelInfo* node) {
    ort::OrtAllocator* allocator;
    ort::check(ort::KernelInfoGetAllocator(node, ort::kDefaultMemory, &allocator));
    allocator_.reset(allocator);
    ort::check(ort::AllocatorGetInfo(allocator, &info));
    ort::check(ort::MemoryInfoGetId(info, &ordinal));
  }

  const ort::OrtMemoryInfo* info;
  int ordinal;

 private:
  std::unique_ptr<ort::OrtAllocator, void (*)(ort::OrtAllocator*)> allocator_{
      nullptr, ort::ReleaseAllocator};
};

std::vector<CUdeviceptr> addresses_of(const std::vector<Buffer>& buffers) {
  std::vector<CUdeviceptr> addresses;
  addresses.reserve(buffers.size());
  for (const Buffer& buffer : buffers) addresses.push_back(CUdeviceptr(buffer.data));
  return addresses;
}

class DirectLauncher final : public Launcher {
 public:
  DirectLauncher(const Program& program, const ort::OrtKernelInfo* node)
      : memory_(node), kernels_(program, Device::numbered(memory_.ordinal)) {}

  void run(const Invocation& invocation) const override {
    void* stream;  // concurrent runs each have their own
    ort::check(ort::KernelContext_GetGPUComputeStream(invocation.context, &stream));

    Addresses addresses{addresses_of(invocation.inputs), addresses_of(invocation.outputs), {}};
    int64_t total = 0;
    for (const int64_t bytes : invocation.workspace_bytes) {
      addresses.workspace.push_back(total);
      total += (bytes + kBufferAlignment - 1) / kBufferAlignment * kBufferAlignment;
    }
    const Current current(kernels_.device);
    const ort::Scratch scratch(invocation.context, memory_.info, total);
    for (CUdeviceptr& address : addresses.workspace) address += CUdeviceptr(scratch.data());
    kernels_.start(invocation, addresses, static_cast<CUstream>(stream));
  }

 private:
  const ProviderMemory memory_;
  const Kernels kernels_;
};

}  // namespace

std::unique_ptr<Launcher> make_direct_launcher(const Program& program,
                                               const ort::OrtKernelInfo* node) {
  return std::make_unique<DirectLauncher>(program, node);
}

}  // namespace fuseline

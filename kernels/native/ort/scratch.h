// Memory from ORT's arena, held for one run of a kernel.
#pragma once

#include <memory>

#include "ort/api.h"

namespace fuseline::ort {

// On a GPU the memory is ordered on the run's stream, so it may be dropped right after a launch.
class Scratch {
 public:
  Scratch(const OrtKernelContext* context, const OrtMemoryInfo* memory, size_t bytes) {
    if (!bytes) return;
    OrtAllocator* allocator;
    check(KernelContext_GetAllocator(context, memory, &allocator));
    allocator_.reset(allocator);  // when memory runs out, ORT throws from the next call
    check(KernelContext_GetScratchBuffer(context, memory, bytes, &data_));
  }

  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  ~Scratch() {
    if (!allocator_) return;
    if (OrtStatus* failure = AllocatorFree(allocator_.get(), data_)) ReleaseStatus(failure);
  }

  char* data() const { return static_cast<char*>(data_); }

 private:
  std::unique_ptr<OrtAllocator, void (*)(OrtAllocator*)> allocator_{nullptr, ReleaseAllocator};
  void* data_ = nullptr;
};

}  // namespace fuseline::ort

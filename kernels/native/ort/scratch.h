// Memory from ORT's arena, held for one run of a kernel.
#pragma once

#include "ort/api.h"

namespace fuseline::ort {

// On a GPU the memory is ordered on the run's stream, so it may be dropped right after a launch.
class Scratch {
 public:
  Scratch(const OrtKernelContext* context, const OrtMemoryInfo* memory, size_t bytes) {
    if (!bytes) return;
    check(KernelContext_GetAllocator(context, memory, &allocator_));
    if (OrtStatus* failure = KernelContext_GetScratchBuffer(context, memory, bytes, &data_)) {
      ReleaseAllocator(allocator_);
      check(failure);
    }
  }

  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  ~Scratch() {
    if (!allocator_) return;
    if (OrtStatus* failure = AllocatorFree(allocator_, data_)) ReleaseStatus(failure);
    ReleaseAllocator(allocator_);
  }

  char* data() const { return static_cast<char*>(data_); }

 private:
  OrtAllocator* allocator_ = nullptr;
  void* data_ = nullptr;
};

}  // namespace fuseline::ort

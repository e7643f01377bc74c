// The interface between the operator and a back end.
#pragma once

#include <memory>

#include "program/invocation.h"

namespace fuseline {

// Made once for each node, when ORT loads the model. The program outlives it.
class Launcher {
 public:
  virtual ~Launcher() = default;

  // Starts the launches of the invocation's bucket. Concurrent runs share one launcher.
  virtual void run(const Invocation& invocation) const = 0;
};

std::unique_ptr<Launcher> make_cpu_launcher(const Program& program);

// A staged launcher is handed host memory by ORT's CPU provider; a direct one, device memory.
std::unique_ptr<Launcher> make_staged_launcher(const Program& program);
std::unique_ptr<Launcher> make_direct_launcher(const Program& program,
                                               const ort::OrtKernelInfo* node);

}  // namespace fuseline

// The two ways in which a run fails. The operator turns them into ORT statuses.
#pragma once

#include <stdexcept>

namespace fuseline {

// The request breaks what the plan assumed, so the source model may still serve it.
struct GuardError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Anything else.
struct KernelError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace fuseline

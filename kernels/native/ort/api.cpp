#include "ort/api.h"

#include <cstring>
#include <string>

#include "program/errors.h"

namespace fuseline::ort {

void bind(const OrtApi* table) {
  const auto* slots = reinterpret_cast<const char*>(table);
#define FUSELINE_SLOT(index, result, name, ...) \
  std::memcpy(&name, slots + index * sizeof(void*), sizeof(void*));
  FUSELINE_ORT_SLOTS(FUSELINE_SLOT)
#undef FUSELINE_SLOT
}

void check(OrtStatus* status) {
  if (!status) return;
  const std::string message = GetErrorMessage(status);
  ReleaseStatus(status);
  throw KernelError(message);
}

}  // namespace fuseline::ort

// Implements problems/unpadding.py: where each token goes when the real ones are laid end to end.
#include "cpu/call.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace {

struct Mask {
  int64_t item_bytes;
  bool is_float;
  const void* data;

  double operator[](int64_t at) const {
    if (is_float) return static_cast<const float*>(data)[at];
    if (item_bytes == 8) return double(static_cast<const int64_t*>(data)[at]);
    if (item_bytes == 4) return static_cast<const int32_t*>(data)[at];
    return static_cast<const uint8_t*>(data)[at];
  }

  // Whether the elements from `first` up to `end` are between 0 and 1, and one of them is 1.
  bool is_plain(int64_t first, int64_t end) const {
    bool has_one = false;
    for (int64_t at = first; at < end; ++at) {
      const double element = (*this)[at];
      if (!(element >= 0 && element <= 1)) return false;
      has_one |= element == 1;
    }
    return has_one;
  }
};

}  // namespace

void unpadding(CpuCall& call) {
  const int64_t batch = call.size(), tokens = call.size();
  const bool reads_first = call.size(1), reads_last = call.size(1);
  const int64_t item_bytes = call.size(8);
  const bool is_float = call.size(1);
  require(item_bytes == 4 || (!is_float && (item_bytes == 1 || item_bytes == 8)),
          "a mask has elements of 1, 4 or 8 bytes");
  const Mask mask{item_bytes, is_float, call.dense(item_bytes, batch, tokens)};
  auto* sources = static_cast<int64_t*>(call.dense(sizeof(int64_t), 3, batch, tokens));
  auto* starts = static_cast<int64_t*>(call.dense(sizeof(int64_t), batch + 1));
  auto* count = static_cast<int64_t*>(call.dense(sizeof(int64_t), 2));
  int64_t *positions = sources + batch * tokens, *slots = positions + batch * tokens;

  int64_t kept = 0;
  for (int64_t row = 0; row < batch; ++row) {
    const int64_t first = row * tokens, end = first + tokens;
    const bool whole = !mask.is_plain(first, end) || (reads_first && mask[first] == 0) ||
                       (reads_last && mask[end - 1] == 0);
    starts[row] = kept;
    for (int64_t at = first; at < end; ++at) {
      slots[at] = whole || mask[at] != 0 ? kept : -1;
      if (slots[at] >= 0) sources[kept] = at, positions[kept++] = at - first;
    }
    for (int64_t at = first; at < end; ++at)
      if (slots[at] < 0) slots[at] = kept - 1;
  }
  starts[batch] = count[0] = kept;
  count[1] = 0;
  for (int64_t at = kept; at < batch * tokens; ++at) sources[at] = positions[at] = 0;
}

}  // namespace fuseline::cpu::FUSELINE_ISA

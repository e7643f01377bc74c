// Implements `Routing` of problems/experts.py: it chooses each row's experts, from logits that the
// linear kernel has written.
#include "cpu/kernels/functions.h"
#include "cpu/kernels/tasks.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace {

// Overwrites `logits`. Where Softmax is NaN, so are the shares, and the first experts are chosen.
void route(float* logits, int64_t experts, int64_t chosen, bool renormalised, float* shares,
           int64_t* indices) {
  float peak = -kInfinity;
  for (int64_t i = 0; i < experts; ++i) peak = logits[i] > peak ? logits[i] : peak;
  Vec totals{};
  for (int64_t i = 0; i < experts; i += kLanes)
    totals += first_lanes(experts - i) ? exp(load(logits + i, experts - i) - peak) : Vec{};
  const float total = sum(totals);
  if (total != total) {
    for (int64_t rank = 0; rank < chosen; ++rank) shares[rank] = total, indices[rank] = rank;
    return;
  }

  for (int64_t rank = 0; rank < chosen; ++rank) {
    int64_t best = 0;
    for (int64_t i = 1; i < experts; ++i)
      if (logits[i] > logits[best] || logits[best] != logits[best]) best = i;
    indices[rank] = best;
    shares[rank] = exp(splat(logits[best] - peak))[0];
    logits[best] = __builtin_nanf("");  // taken
  }
  float kept = 0;
  for (int64_t rank = 0; rank < chosen; ++rank) kept += shares[rank];
  for (int64_t rank = 0; rank < chosen; ++rank) shares[rank] /= renormalised ? kept : total;
}

}  // namespace

void routing(CpuCall& call) {
  const int64_t rows = call.size(), experts = call.size(), chosen = call.size(experts);
  const bool renormalised = call.size(1);
  float* logits = call.floats(rows, experts);
  float* shares = call.floats(rows, chosen);
  auto* indices = static_cast<int64_t*>(call.dense(sizeof(int64_t), rows, chosen));
  parallel_ranges(call, rows, 8 * experts * chosen, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row)
      route(logits + row * experts, experts, chosen, renormalised, shares + row * chosen,
            indices + row * chosen);
  });
}

}  // namespace fuseline::cpu::FUSELINE_ISA

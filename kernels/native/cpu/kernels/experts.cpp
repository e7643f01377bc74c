// Implements `Experts` of problems/experts.py: it sorts the rows by expert, runs two grouped
// products, and combines the rows.
#include "cpu/kernels/projection.h"
#include "cpu/kernels/tasks.h"

// An AVX-512 machine runs this on weights that were packed for AVX2.
namespace fuseline::cpu::avx2 {
void experts(CpuCall& call);
}

namespace fuseline::cpu::FUSELINE_ISA {
namespace {

// A counting sort. Choice i goes to row places[i]; expert e gets rows starts[e] to starts[e + 1].
void sort_by_expert(const int64_t* indices, int64_t choices, int64_t experts, int64_t* starts,
                    int64_t* places) {
  for (int64_t e = 0; e <= experts; ++e) starts[e] = 0;
  for (int64_t i = 0; i < choices; ++i) {
    if (indices[i] < 0 || indices[i] >= experts)
      refuse_request("a row chooses expert %lld, but there are %lld", (long long)indices[i],
                     (long long)experts);
    places[i] = starts[indices[i] + 1]++;
  }
  for (int64_t e = 0; e < experts; ++e) starts[e + 1] += starts[e];
  for (int64_t i = 0; i < choices; ++i) places[i] += starts[indices[i]];
}

// `first` is the first expert's projection; the others' weights follow its own.
void project_groups(const CpuCall& call, const Projection& first, const float* x, int64_t experts,
                    const int64_t* starts) {
  const int64_t strips = first.strips();
  if (strips == 0) return;
  const int64_t step = block_rows(starts[experts], first.depth, strips);
  const auto blocks = [&](int64_t e) { return ceil_div(starts[e + 1] - starts[e], step); };
  int64_t count = 0;
  for (int64_t e = 0; e < experts; ++e) count += blocks(e);

  parallel(call, count * strips, [&](int64_t task) {
    int64_t e = 0, block = task / strips;
    for (; block >= blocks(e); ++e) block -= blocks(e);
    Projection expert = first;
    expert.weights += e * first.column_bytes() * first.packed_width();
    const int64_t row = starts[e] + block * step;
    expert.run(x, first.depth, row, least(step, starts[e + 1] - row), task % strips);
  });
}

}  // namespace

void experts(CpuCall& call) {
#if defined(__AVX512F__)
  if (CpuCall peek = call; !read_layout(peek).has_whole_vectors()) return avx2::experts(call);
#endif
  const StripLayout layout = read_layout(call);
  const int64_t rows = call.size(), depth = call.size(INT32_MAX), hidden = call.size(INT32_MAX);
  const int64_t width = call.size(INT32_MAX), experts = call.size(INT32_MAX), chosen = call.size();
  const auto activation = Activation(call.size(kSilu));
  Projection inward{depth, hidden, layout, nullptr, activation, true, nullptr, nullptr};
  Projection outward{hidden, width, layout, nullptr, kIdentity, false, nullptr, nullptr};
  inward.weights = call.bytes(experts, inward.column_bytes(), inward.packed_width());
  outward.weights = call.bytes(experts, outward.column_bytes(), outward.packed_width());
  const float* x = call.floats(rows, depth);
  const float* shares = call.floats(rows, chosen);
  const auto* indices = static_cast<int64_t*>(call.dense(sizeof(int64_t), rows, chosen));
  float* out = call.floats(rows, width);
  auto* starts = static_cast<int64_t*>(call.dense(sizeof(int64_t), experts + 1));
  auto* places = static_cast<int64_t*>(call.dense(sizeof(int64_t), rows, chosen));
  inward.out = call.floats(rows, chosen, hidden);
  // The sorted rows have been used up by the time that the results replace them.
  float* sorted = outward.out = call.floats(rows, chosen, most(depth, width));
  if (rows == 0) return;

  sort_by_expert(indices, rows * chosen, experts, starts, places);
  parallel_ranges(call, rows * chosen, depth, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i)
      __builtin_memcpy(sorted + places[i] * depth, x + i / chosen * depth, depth * sizeof(float));
  });
  project_groups(call, inward, sorted, experts, starts);
  project_groups(call, outward, inward.out, experts, starts);
  parallel_ranges(call, rows, chosen * width, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row)
      for (int64_t column = 0; column < width; column += kLanes) {
        Vec total{};
        for (int64_t i = row * chosen; i < (row + 1) * chosen; ++i)
          total += shares[i] * load(sorted + places[i] * width + column, width - column);
        store(out + row * width + column, total, width - column);
      }
  });
}

}  // namespace fuseline::cpu::FUSELINE_ISA

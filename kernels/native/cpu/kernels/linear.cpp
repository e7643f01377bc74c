// Implements problems/linear.py for float weights. All outputs share one parallel loop.
#include "cpu/kernels/projection.h"
#include "cpu/kernels/tasks.h"

// An AVX-512 machine runs this on weights that were packed for AVX2.
namespace fuseline::cpu::avx2 {
void linear(CpuCall& call);
}

namespace fuseline::cpu::FUSELINE_ISA {

void linear(CpuCall& call) {
#if defined(__AVX512F__)
  if (CpuCall peek = call; !read_layout(peek).has_whole_vectors()) return avx2::linear(call);
#endif
  const StripLayout layout = read_layout(call);
  constexpr int kMaxOutputs = 16;
  const int64_t rows = call.size(), depth = call.size(INT32_MAX);
  const View x = call.matrices({0, {}, 1}, rows, depth);
  const auto activation = Activation(call.size(kSilu));
  const bool gated = call.size(1);

  Projection projections[kMaxOutputs];
  int64_t strips = 0;
  for (int64_t i = 0, count = call.size(kMaxOutputs); i < count; ++i) {
    Projection& p = projections[i];
    p = {depth, call.size(INT32_MAX), layout, nullptr, activation, gated, nullptr, nullptr};
    p.weights = call.bytes(p.column_bytes(), p.packed_width());
    p.out = call.floats(rows, p.width);
    if (!call.absent()) p.preactivation = call.floats(rows, p.width);
    strips += p.strips();
  }
  if (rows == 0 || strips == 0) return;

  const int64_t step = block_rows(rows, depth, strips);
  parallel(call, ceil_div(rows, step) * strips, [&](int64_t task) {
    const int64_t first = task / strips * step;
    int64_t strip = task % strips;
    const Projection* p = projections;
    for (; strip >= p->strips(); ++p) strip -= p->strips();
    p->run(reinterpret_cast<const float*>(x.data), x.row_stride, first, least(step, rows - first),
           strip);
  });
}

}  // namespace fuseline::cpu::FUSELINE_ISA

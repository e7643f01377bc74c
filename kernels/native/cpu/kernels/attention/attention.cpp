// problems/attention.py. A task is one block of one head's queries.
#include "cpu/kernels/attention/head.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/tasks.h"

namespace fuseline::cpu::FUSELINE_ISA {

void attention(Call& call) {
  const Shape batch = call.shape();
  const int64_t queries = call.size();
  Head shared{};
  shared.keys = call.size();
  shared.head_size = call.size(kMaxHeadSize);
  shared.value_size = call.size(kMaxHeadSize);
  shared.scale = call.real();
  shared.zeroes_nan = call.size(1);

  const View q = call.matrices(batch, queries, shared.head_size);
  const View k = call.matrices(batch, shared.keys, shared.head_size);
  const View v = call.matrices(batch, shared.keys, shared.value_size);
  const View out = call.matrices(batch, queries, shared.value_size);
  shared.q_stride = q.row_stride, shared.k_stride = k.row_stride;
  shared.v_stride = v.row_stride, shared.out_stride = out.row_stride;

  View values[kMaxMasks] = {};
  shared.mask_count = call.size(kMaxMasks);
  for (int i = 0; i < shared.mask_count; ++i) {
    Mask& mask = shared.masks[i];
    mask.kind = Mask::Kind(call.size(Mask::kReplaces));
    mask.fill = call.real();
    mask.causal = !call.absent();
    if (mask.causal) mask.causal_offset = most(-queries, least(shared.keys, call.integer()));
    if (mask.kind == Mask::kBias || !call.absent())
      values[i] = call.view(mask.kind == Mask::kBias ? 4 : 1, batch, queries, shared.keys);
    mask.query_stride = values[i].row_stride;
    mask.key_stride = values[i].column_stride;
  }

  const int64_t blocks = ceil_div(queries, kStrip);
  parallel(call, batch.count * blocks, [&](int64_t task) {
    const Cursor at(batch, task / blocks);
    Head head = shared;
    head.q = at.in(q), head.k = at.in(k), head.v = at.in(v), head.out = at.in(out);
    for (int i = 0; i < head.mask_count; ++i)
      head.masks[i].values = head.masks[i].kind == Mask::kBias
                                 ? reinterpret_cast<const char*>(at.in(values[i]))
                                 : at.in<char>(values[i]);
    // Under a causal mask the last blocks take longest, so they start first.
    const int64_t first = (blocks - 1 - task % blocks) * kStrip;
    const int64_t count = least(kStrip, queries - first);
    if (count > kLanes / 4) return attend_block(head, {first, count});
    for (int64_t i = 0; i < count; ++i) attend_row(head, first + i);
  });
}

}  // namespace fuseline::cpu::FUSELINE_ISA

// Implements problems/attention.py. A task is one block of one head's queries.
#include "cpu/kernels/attention/head.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/tasks.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace {

struct Sequences {
  int64_t count, longest;
  const int64_t* starts;  // null where all the queries are one sequence
};

Sequences read_sequences(CpuCall& call, int64_t queries, int64_t keys) {
  if (call.absent()) return {1, queries, nullptr};
  const int64_t count = call.size(INT32_MAX), longest = call.size(INT32_MAX);
  const auto* starts = static_cast<const int64_t*>(call.dense(sizeof(int64_t), count + 1));
  bool fits = queries == keys && starts[0] == 0 && starts[count] == queries;
  for (int64_t i = 0; fits && i < count; ++i)
    fits = starts[i] <= starts[i + 1] && starts[i + 1] - starts[i] <= longest;
  require(fits, "the sequences do not add up to the queries");
  return {count, longest, starts};
}

// Restricts a head to the queries and keys of one sequence.
void narrow(Head& head, Range rows) {
  head.keys = rows.count;
  head.q += rows.first * head.q_stride, head.k += rows.first * head.k_stride;
  head.v += rows.first * head.v_stride, head.out += rows.first * head.out_stride;
  for (int i = 0; i < head.mask_count; ++i)
    if (Mask& mask = head.masks[i]; mask.values)
      mask.values = with_values(mask, rows.first, rows.first,
                                [](auto* values) { return reinterpret_cast<const char*>(values); });
}

// One of the blocks that cover the queries; those past the last are empty.
Range query_block(int64_t queries, int64_t index) {
  if (queries == 0) return {0, 0};
  const EvenSplit vectors = split_evenly(ceil_div(queries, kLanes), kBestStrip / kLanes);
  const int64_t first = (index * vectors.size + least(index, vectors.larger)) * kLanes;
  return {first, least((vectors.size + (index < vectors.larger)) * kLanes, queries - first)};
}

}  // namespace

void attention(CpuCall& call) {
  const Shape batch = call.shape();
  const int64_t queries = call.size();
  Head shared{};
  shared.keys = call.size();
  shared.head_size = call.size(kMaxHeadSize);
  shared.value_size = call.size(kMaxHeadSize);
  shared.scale = call.real();
  shared.zeroes_nan = call.size(1);
  shared.score_grid = read_grid(call);
  shared.probability_grid = read_grid(call);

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

  const Sequences sequences = read_sequences(call, queries, shared.keys);
  const int64_t blocks = ceil_div(sequences.longest, kBestStrip);
  parallel(call, sequences.count * batch.count * blocks, [&](int64_t task) {
    const int64_t* start =
        sequences.starts ? sequences.starts + task / blocks / batch.count : nullptr;
    const Range rows = start ? Range{start[0], start[1] - start[0]} : Range{0, queries};
    // Under a causal mask the last blocks take longest, so they start first.
    const auto [first, count] = query_block(rows.count, blocks - 1 - task % blocks);
    if (count <= 0) return;

    const Cursor at(batch, task / blocks % batch.count);
    Head head = shared;
    head.q = at.in(q), head.k = at.in(k), head.v = at.in(v), head.out = at.in(out);
    for (int i = 0; i < head.mask_count; ++i)
      head.masks[i].values = head.masks[i].kind == Mask::kBias
                                 ? reinterpret_cast<const char*>(at.in(values[i]))
                                 : at.in<char>(values[i]);
    if (start) narrow(head, rows);
    if (count > kLanes / 4) return attend_block(head, {first, count});
    for (int64_t i = 0; i < count; ++i) attend_row(head, first + i);
  });
}

}  // namespace fuseline::cpu::FUSELINE_ISA

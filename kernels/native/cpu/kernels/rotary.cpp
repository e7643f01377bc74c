// Implements problems/rotary.py: rotary position embedding.
#include "cpu/kernels/tasks.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace {

// One head's entries of a table, over (2, pairs).
struct Table {
  const float* data;
  int64_t member_stride, pair_stride;

  FUSELINE_INLINE Vec of_member(int member, int64_t pair, int64_t count) const {
    return gather(data + member * member_stride + pair * pair_stride, pair_stride, count);
  }

  // For `count` elements from `pair` on, with the members of each pair side by side.
  template <int... lane>
  FUSELINE_INLINE Vec interleaved(int64_t pair, int64_t count,
                                  std::integer_sequence<int, lane...>) const {
    if (member_stride == 1 && pair_stride == 2) return load(data + 2 * pair, count);
    const int64_t pairs = least(count, kLanes) / 2;
    return shuffle<(lane / 2 + lane % 2 * kLanes)...>(of_member(0, pair, pairs),
                                                      of_member(1, pair, pairs));
  }
};

void turn_halves(const float* x, Table cos, Table sin, int64_t pairs, float* out) {
  for (int64_t i = 0; i < pairs; i += kLanes) {
    const int64_t count = pairs - i;
    const Vec a = load(x + i, count), b = load(x + pairs + i, count);
    store(out + i, a * cos.of_member(0, i, count) - b * sin.of_member(0, i, count), count);
    store(out + pairs + i, b * cos.of_member(1, i, count) + a * sin.of_member(1, i, count), count);
  }
}

void turn_neighbours(const float* x, Table cos, Table sin, int64_t pairs, float* out) {
  const Vec sign = (lane_numbers(EachLane()) & 1) != 0 ? splat(1) : splat(-1);
  for (int64_t i = 0; i < 2 * pairs; i += kLanes) {
    const int64_t count = 2 * pairs - i;
    const Vec own = load(x + i, count), other = sign * exchange<1>(own, EachLane());
    store(out + i,
          own * cos.interleaved(i / 2, count, EachLane()) +
              other * sin.interleaved(i / 2, count, EachLane()),
          count);
  }
}

}  // namespace

void rotary(CpuCall& call) {
  const Shape batch = call.shape();
  const int64_t size = call.size(), pairs = call.size(size / 2);
  const auto turn = call.size(1) ? turn_neighbours : turn_halves;
  const View x = call.matrices(batch, 1, size), out = call.matrices(batch, 1, size);
  const View cos = call.view(sizeof(float), batch, 2, pairs);
  const View sin = call.view(sizeof(float), batch, 2, pairs);

  parallel_ranges(call, batch.count, 2 * size, [&](int64_t first, int64_t end) {
    for (Cursor at(batch, first); first < end; ++first, at.advance()) {
      const float* from = at.in(x);
      float* to = at.in(out);
      turn(from, {at.in(cos), cos.row_stride, cos.column_stride},
           {at.in(sin), sin.row_stride, sin.column_stride}, pairs, to);
      for (int64_t i = 2 * pairs; i < size; i += kLanes)
        store(to + i, load(from + i, size - i), size - i);
    }
  });
}

}  // namespace fuseline::cpu::FUSELINE_ISA

#include "cpu/kernels/epilogue.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace {

template <Vec (*activate)(Vec), bool kGated>
void activate_rows(const SumBlock block) {
  constexpr int kGroup = 3;  // their chains of multiplies overlap: 2% of a GELU layer on Zen 3
  for (int64_t row = 0; row < block.rows; ++row) {
    const auto value = [&](int64_t column) __attribute__((always_inline)) {
      const int64_t at = row * block.stride + column;
      const Vec activated = activate(load(block.sums + at));
      return kGated ? activated * load(block.factors + at) : activated;
    };
    float* out = block.out + row * block.out_stride;
    int64_t column = 0;
    for (; column + kGroup * kLanes <= block.columns; column += kGroup * kLanes) {
      const Vec group[kGroup] = {value(column), value(column + kLanes), value(column + 2 * kLanes)};
      for (int v = 0; v < kGroup; ++v) store(out + column + v * kLanes, group[v]);
    }
    for (; column < block.columns; column += kLanes)
      store(out + column, value(column), block.columns - column);
  }
}

template <Vec (*activate)(Vec)>
void epilogue(const SumBlock block) {
  (block.factors ? activate_rows<activate, true> : activate_rows<activate, false>)(block);
}

constexpr void (*kEpilogues[])(SumBlock) = {epilogue<identity>, epilogue<relu>, epilogue<gelu>,
                                            epilogue<gelu_tanh>, epilogue<silu>};

}  // namespace

void apply_epilogue(Activation activation, const SumBlock& block) { kEpilogues[activation](block); }

}  // namespace fuseline::cpu::FUSELINE_ISA

// Implements problems/elementwise.py as an interpreter whose registers hold blocks of elements. A
// block stays in L1 from step to step, and is long enough that choosing the next step costs little.
#include "cpu/kernels/functions.h"
#include "cpu/kernels/tasks.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace {

constexpr int kBlock = 512;
constexpr int kMaxRegisters = 64, kMaxSteps = 256;

using Function = void (*)(const float* const* arguments, float* result, int64_t count);

FUSELINE_INLINE Vec truth(Ints condition) { return condition ? splat(1) : Vec{}; }

template <class Body>
FUSELINE_INLINE void map(const float* const* arguments, float* result, int64_t count, Body body) {
  const float *x = arguments[0], *y = arguments[1], *z = arguments[2];
  for (int64_t i = 0; i < count; i += kLanes)
    store(result + i, body(load(x + i), load(y + i), load(z + i)));
}

#define FUSELINE_FUNCTION(expression)                                                             \
  [](const float* const* arguments, float* result, int64_t count) {                               \
    map(arguments, result, count,                                                                 \
        [](Vec x, [[maybe_unused]] Vec y, [[maybe_unused]] Vec z) -> Vec { return expression; }); \
  }

// Five steps in one: the arguments are x, then a grid's three constants.
void round_to_grid(const float* const* arguments, float* result, int64_t count) {
  const float* x = arguments[0];
  const Grid grid{*arguments[1], *arguments[2], *arguments[3]};
  for (int64_t i = 0; i < count; i += kLanes) store(result + i, grid.rounded(load(x + i)));
}

// In the order of `NATIVE_FUNCTIONS` in cpu/elementwise.py.
constexpr Function kFunctions[] = {
    FUSELINE_FUNCTION(x),
    FUSELINE_FUNCTION(relu(x)),
    FUSELINE_FUNCTION(gelu(x)),
    FUSELINE_FUNCTION(gelu_tanh(x)),
    FUSELINE_FUNCTION(x * exact_sigmoid(x)),
    FUSELINE_FUNCTION(exact_sigmoid(x)),
    FUSELINE_FUNCTION(tanh(x)),
    FUSELINE_FUNCTION(erf(x)),
    FUSELINE_FUNCTION(exp(x)),
    FUSELINE_FUNCTION(log(x)),
    FUSELINE_FUNCTION(sqrt(x)),
    FUSELINE_FUNCTION(wave<0>(x)),
    FUSELINE_FUNCTION(wave<1>(x)),
    FUSELINE_FUNCTION(atan(x)),
    FUSELINE_FUNCTION(-x),
    FUSELINE_FUNCTION(abs(x)),
    FUSELINE_FUNCTION(floor(x)),
    FUSELINE_FUNCTION(-floor(-x)),
    FUSELINE_FUNCTION(round(x)),
    FUSELINE_FUNCTION(x + y),
    FUSELINE_FUNCTION(x - y),
    FUSELINE_FUNCTION(x * y),
    FUSELINE_FUNCTION(x / y),
    FUSELINE_FUNCTION(pow(x, y)),
    FUSELINE_FUNCTION(x != x ? x : max(x, y)),
    FUSELINE_FUNCTION(x != x ? x : min(x, y)),
    FUSELINE_FUNCTION(truth(x < y)),
    FUSELINE_FUNCTION(truth(x <= y)),
    FUSELINE_FUNCTION(truth(x == y)),
    FUSELINE_FUNCTION(truth(x != x)),
    FUSELINE_FUNCTION(truth(x == 0)),
    FUSELINE_FUNCTION(truth((x != 0) & (y != 0))),
    FUSELINE_FUNCTION(truth((x != 0) | (y != 0))),
    FUSELINE_FUNCTION(x != 0 ? y : z),
    round_to_grid,
};
constexpr int kFunctionCount = sizeof kFunctions / sizeof kFunctions[0];

// An input, with its axes merged wherever its strides allow: the last one is its longest run.
struct Operand {
  Shape outer;
  View view;  // over `outer`, then columns
  int64_t run;
  bool boolean;
};

Operand read_operand(CpuCall& call, const Shape& shape) {
  const bool boolean = call.size(1);
  Operand operand{shape, call.view(boolean ? 1 : sizeof(float), shape, 1, 1), 1, boolean};
  View& view = operand.view;
  for (int& rank = operand.outer.rank; rank > 0 && shape.count > 0; --rank) {
    const int64_t size = shape.sizes[rank - 1], stride = view.strides[rank - 1];
    if (operand.run == 1) view.column_stride = stride;
    if (size > 1 && stride != view.column_stride * operand.run) break;
    operand.run *= size;
  }
  return operand;
}

// The operand's next `count` elements: in place where it can be, else copied to `spare`.
template <class T>
const float* fetch(const Operand& operand, int64_t first, int64_t count, float* spare) {
  Cursor at(operand.outer, first / operand.run);
  const int64_t stride = operand.view.column_stride;
  int64_t column = first % operand.run;
  if constexpr (sizeof(T) == sizeof(float))
    if (stride == 1 && column + round_up(count, kLanes) <= operand.run)
      return at.in(operand.view) + column;
  for (int64_t done = 0; done < count; column = 0, at.advance()) {
    const T* from = at.in<T>(operand.view) + column * stride;
    const int64_t length = least(operand.run - column, count - done);
    for (int64_t i = 0; i < length; i += kLanes)
      store(spare + done + i,
            stride ? gather(from + i * stride, stride, length - i) : splat(from[0]));
    done += length;
  }
  return spare;
}

struct Step {
  Function function;
  int arguments[4], result;
  float* output;  // where the result also goes, or null
};

// Registers hold the operands, then the constants; steps write to the others.
struct Chain {
  int operand_count, constant_count, step_count;
  Operand operands[kMaxRegisters];
  float constants[kMaxRegisters];
  Step steps[kMaxSteps];

  void run(int64_t first, int64_t end) const {
    alignas(kLineBytes) float blocks[kMaxRegisters][kBlock + kLanes];
    const float* registers[kMaxRegisters];
    for (int i = 0; i < kMaxRegisters; ++i) registers[i] = blocks[i];
    for (int i = 0; i < constant_count; ++i)
      for (int64_t j = 0; j < least(kBlock, end - first); j += kLanes)
        store(blocks[operand_count + i] + j, splat(constants[i]));

    for (; first < end; first += kBlock) {
      const int64_t count = least(kBlock, end - first);
      for (int i = 0; i < operand_count; ++i)
        registers[i] = (operands[i].boolean ? fetch<uint8_t> : fetch<float>)(operands[i], first,
                                                                             count, blocks[i]);
      for (const Step* step = steps; step < steps + step_count; ++step) {
        const auto& [x, y, z, w] = step->arguments;
        const float* arguments[] = {registers[x], registers[y], registers[z], registers[w]};
        const bool direct = step->output && count % kLanes == 0;
        float* result = direct ? step->output + first : blocks[step->result];
        step->function(arguments, result, count);
        registers[step->result] = result;
        if (step->output && !direct)
          __builtin_memcpy(step->output + first, result, count * sizeof(float));
      }
    }
  }
};

}  // namespace

void elementwise(CpuCall& call) {
  const Shape shape = call.shape();
  Chain chain;
  chain.operand_count = call.size(kMaxRegisters);
  for (int i = 0; i < chain.operand_count; ++i) chain.operands[i] = read_operand(call, shape);
  chain.constant_count = call.size(kMaxRegisters - chain.operand_count);
  for (int i = 0; i < chain.constant_count; ++i) chain.constants[i] = call.real();
  chain.step_count = call.size(kMaxSteps);
  for (int i = 0; i < chain.step_count; ++i) {
    Step& step = chain.steps[i];
    step.function = kFunctions[call.size(kFunctionCount - 1)];
    for (int& argument : step.arguments) argument = call.size(kMaxRegisters - 1);
    step.result = call.size(kMaxRegisters - 1);
    step.output = call.absent() ? nullptr : call.floats(shape.count);
  }
  parallel_ranges(call, ceil_div(shape.count, kBlock), kBlock * chain.step_count / 2,
                  [&](int64_t first, int64_t end) {
                    chain.run(first * kBlock, least(shape.count, end * kBlock));
                  });
}

}  // namespace fuseline::cpu::FUSELINE_ISA

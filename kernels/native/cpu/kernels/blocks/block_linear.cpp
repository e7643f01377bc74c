// problems/linear.py with rows that are rounded by block, and multiplied as integers.
//
// A run of the weights is unpacked into registers, and the rows pass by it; their sums wait in L1.
// So one loop serves any number of rows, and it reads the weights once, in the order they lie in.
#include "cpu/kernels/blocks/outputs.h"
#include "cpu/kernels/tasks.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace blocks {
namespace {

constexpr int64_t kTaskRows = 64;  // their sums take 12 KB
constexpr float kLargest = 127;

// One run of one row. The workspace has the first run of every row, then the second, and so on.
struct RowRun {
  int8_t terms[kLongRun];
  float scale, sum;
  int32_t start;  // what the integer sums start from, to undo the move of the weights
};
static_assert(sizeof(RowRun) == 44, "cpu/block_linear.py sizes the workspace");

int32_t start_of(int32_t sum, int64_t bits) {
  // The first of a lane's two shorts takes it all. Its true sum is then at most 32 * 8 * 127.
  if (kSumsPairs) return uint16_t(-8 * sum);
  return bits == 4 ? -8 * sum : kDotIsSigned ? 0 : -128 * sum;
}

// NaN counts as the largest.
FUSELINE_INLINE float largest_magnitude(const float* x, int64_t count) {
  const auto larger = [](Vec a, Vec b) { return Vec(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); };
  Vec largest{};
  for (int64_t i = 0; i < count; i += kLanes)
    largest = larger(largest, abs(load(x + i, count - i)));
  return reduce(largest, larger);
}

// `rounded_rows` of problems/quantisation.py, for one block. Returns the place of the next run.
FUSELINE_INLINE RowRun* round_block(const float* x, int64_t count, int64_t bits, RowRun* run,
                                    int64_t rows) {
  using Bytes [[gnu::vector_size(kLanes)]] = int8_t;
  const float largest = largest_magnitude(x, count);
  const float inverse = largest > 0x1p-120f ? kLargest / largest : 0;  // it must be finite
  const float scale = largest < kInfinity ? largest / kLargest : __builtin_nanf("");
  for (int64_t first = 0; first < count; first += kLongRun, run += rows) {
    Vec total{};
#pragma GCC unroll 8
    for (int i = 0; i < kLongRun; i += kLanes) {
      const int64_t left = largest < kInfinity ? count - first - i : 0;
      const Vec integers = left > 0 ? round(load(x + first + i, left) * inverse) : Vec{};
      const Bytes bytes = __builtin_convertvector(__builtin_convertvector(integers, Ints), Bytes);
      __builtin_memcpy(run->terms + i, &bytes, sizeof bytes);
      total += integers;
    }
    run->scale = scale, run->sum = sum(total);
    run->start = start_of(int32_t(run->sum), bits);
  }
  return run;
}

void round_row(const float* x, const Layout& layout, RowRun* run, int64_t rows) {
  for (int64_t first = 0; first < layout.depth; first += layout.block) {
    const int64_t count = least(layout.block, layout.depth - first);
    run = count == kLongRun ? round_block(x + first, kLongRun, layout.bits, run, rows)
                            : round_block(x + first, count, layout.bits, run, rows);
  }
}

// `sums` plus four terms. With kSumsPairs a lane is two shorts, so the weights must be nibbles.
FUSELINE_INLINE void add_terms(Ints& sums, Ints weights, Ints x) {
  sums =
      kSumsPairs ? Ints(UnsignedShorts(sums) + dot_pairs(weights, x)) : dot_bytes(sums, weights, x);
#if defined(__AVX2__)
  asm("" : "+v"(sums));  // GCC would do all the products first, and spill them
#endif
}

// One run of `kVectors` vectors of columns, unpacked.
template <int kBits, int kRun, int kVectors>
struct RunWeights {
  static constexpr int kQuads = kRun / 4;
  // Products of whole bytes would saturate a short, so there the two nibbles are summed apart.
  static constexpr bool kSplit = kBits == 8 && kSumsPairs;

  Ints quads[kQuads][kVectors], low[kSplit ? kQuads : 1][kVectors];

  FUSELINE_INLINE RunWeights(const char* steps, int64_t line_bytes) {
#pragma GCC unroll 8
    for (int line = 0; line < kRun * kBits / 32; ++line)
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) {
        const Ints step = load_ints(steps + line * line_bytes + v * sizeof(Ints));
        const Ints first = step & 0x0f0f0f0f, second = Ints(Bits(step) >> 4) & 0x0f0f0f0f;
        if constexpr (kBits == 4)
          quads[2 * line][v] = first, quads[2 * line + 1][v] = second;
        else if constexpr (kSplit)
          low[line][v] = first, quads[line][v] = second;
        else
          quads[line][v] = step ^ (kDotIsSigned ? int32_t(0x80808080) : 0);
      }
  }

  // The exact sums of the row's integers times the signed weights.
  FUSELINE_INLINE void multiply(const RowRun& row, Ints (&sums)[kVectors]) const {
    Ints low_sums[kVectors] = {};
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) sums[v] = splat_bytes(&row.start);
#pragma GCC unroll 8
    for (int quad = 0; quad < kQuads; ++quad) {
      const Ints x = splat_bytes(row.terms + 4 * quad);
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) {
        add_terms(sums[v], quads[quad][v], x);
        if constexpr (kSplit) add_terms(low_sums[v], low[quad][v], x);
      }
    }
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v)
      if constexpr (kSplit)
        sums[v] = dot_shorts(sums[v], 0x100010 + Ints{}) + add_shorts(low_sums[v]);
      else if constexpr (kSumsPairs)
        sums[v] = add_shorts(sums[v]);
  }
};

struct RoundedRows {
  const RowRun* runs;
  int64_t rows;  // in all tasks
};

// Adds the products to `totals`, whose rows are kStripColumns long.
template <int kBits, int kRun, bool kZeroPoints, int kVectors>
void accumulate(const Layout& layout, RoundedRows x, const Task& task, float* totals) {
  constexpr int kLines = kRun * kBits / 32 + 1 + kZeroPoints;
  constexpr int kColumns = kVectors * kLanes;
  const int64_t columns = kVectors > 1 ? kStripColumns : task.strip.columns, rows = task.rows;
  const int64_t line_bytes = 4 * columns;
  const RowRun* first = x.runs + task.first_row;
  // A burst of fetches would stall the rows, so they go between them: 7% at 8 rows, on Skylake.
  uintptr_t fetched = reinterpret_cast<uintptr_t>(task.strip.data) + kLeadBytes;
  const auto fetch = [&] {
    prefetch(fetched), prefetch(fetched + kLineBytes);
    fetched += 2 * kLineBytes;
  };
  for (SpanReader<kBits> reader(layout, task.strip); !reader.done(); first += x.rows) {
    uintptr_t target = reinterpret_cast<uintptr_t>(reader.position()) + kLeadBytes;
    const Span span = reader.next(kRun);
    for (int64_t column = 0; column < columns; column += kColumns) {
      target += kLines * 4 * kColumns;
      const RunWeights<kBits, kRun, kVectors> weights(span.steps + 4 * column, line_bytes);
      const char* const scales = span.scales + 4 * column;
      float* total = totals + column;
      for (const RowRun* row = first; row < first + rows; ++row, total += kStripColumns) {
        if (fetched < target) fetch();
        Ints sums[kVectors];
        weights.multiply(*row, sums);
#pragma GCC unroll 3
        for (int v = 0; v < kVectors; ++v) {
          const char* const scale = scales + v * sizeof(Vec);
          Vec product = __builtin_convertvector(sums[v], Vec);
          if constexpr (kZeroPoints) product -= Vec(load_ints(scale + line_bytes)) * row->sum;
          product *= Vec(load_ints(scale));
          store(total + v * kLanes, load(total + v * kLanes) + product * row->scale);
        }
      }
      while (fetched < target) fetch();
    }
  }
}

template <int kBits, int kRun, bool kZeroPoints>
void multiply_strip(const Layout& layout, RoundedRows x, const Task& task) {
  // A vector of columns takes 8 registers, or 16 if its bytes are split.
#if defined(__AVX512F__) || defined(__aarch64__)
  constexpr int kVectors = RunWeights<kBits, kRun, 1>::kSplit ? 1 : 3;
#else
  constexpr int kVectors = 1;
#endif
  alignas(kLineBytes) float totals[kTaskRows * kStripColumns];
  for (int64_t i = 0; i < task.rows * kStripColumns; i += kLanes) store(totals + i, Vec{});
  if (task.strip.columns == kStripColumns)
    accumulate<kBits, kRun, kZeroPoints, kVectors>(layout, x, task, totals);
  else
    accumulate<kBits, kRun, kZeroPoints, 1>(layout, x, task, totals);
  for (int64_t row = 0; row < task.rows; ++row)
    for (int64_t column = 0; column < task.strip.columns; column += kLanes)
      store(task.out + row * task.out_stride + column,
            load(totals + row * kStripColumns + column) +
                (task.bias ? load(task.bias + column) : Vec{}));
}

using Multiply = void (*)(const Layout&, RoundedRows, const Task&);

// By whether the runs are long, then by whether there are zero points.
template <int kBits>
constexpr Multiply kMultiply[2][2] = {
    {multiply_strip<kBits, kShortRun, false>, multiply_strip<kBits, kShortRun, true>},
    {multiply_strip<kBits, kLongRun, false>, multiply_strip<kBits, kLongRun, true>}};

void run(CpuCall& call) {
  const Layout layout = read_layout(call);
  const int64_t rows = call.size();
  const View x = call.matrices({0, {}, 1}, rows, layout.depth);
  auto* const runs = static_cast<RowRun*>(call.dense(sizeof(RowRun), layout.runs(), rows));
  const Outputs outputs(call, layout, rows);
  if (outputs.empty()) return;

  parallel_ranges(call, rows, layout.depth, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row)
      round_row(reinterpret_cast<const float*>(x.data) + row * x.row_stride, layout, runs + row,
                rows);
  });
  const auto& table = layout.bits == 4 ? kMultiply<4> : kMultiply<8>;
  const Multiply multiply = table[layout.run() == kLongRun][layout.has_zero_points];
  outputs.compute(kTaskRows, [&](const Task& task) { multiply(layout, {runs, rows}, task); });
}

}  // namespace
}  // namespace blocks

void block_linear(CpuCall& call) { blocks::run(call); }

}  // namespace fuseline::cpu::FUSELINE_ISA

// Implements problems/linear.py for rows that are quantised by block and multiplied as integers.
//
// A run of the weights is unpacked into registers, and the rows pass by it; their sums wait in L1.
// So one loop serves any number of rows, and it reads the weights once, in the order they lie in.
#include "cpu/kernels/blocks/outputs.h"
#include "cpu/kernels/blocks/rows.h"
#include "cpu/kernels/tasks.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace blocks {
namespace {

constexpr int64_t kTaskRows = 64;  // their sums take 12 KB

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
  DestinationFetcher destination(task, layout.depth, kRun);
  const auto fetch = [&] {
    prefetch(fetched), prefetch(fetched + kLineBytes);
    fetched += 2 * kLineBytes;
  };
  for (SpanReader<kBits> reader(layout, task.strip); !reader.done(); first += x.rows) {
    uintptr_t target = reinterpret_cast<uintptr_t>(reader.position()) + kLeadBytes;
    const Span span = reader.next(kRun);
    destination.fetch_some();
    for (int64_t column = 0; column < columns; column += kColumns) {
      target += kLines * 4 * kColumns;
      const RunWeights<kBits, kRun, kVectors> weights(span.steps + 4 * column, line_bytes);
      const char* const scales = span.scales + 4 * column;
      float* total = totals + column;
      const RowRun *row = first, *const end = first + rows;
      const auto add_row = [&]() __attribute__((always_inline)) {
        Ints sums[kVectors];
        weights.multiply(*row, sums);
#pragma GCC unroll 3
        for (int v = 0; v < kVectors; ++v) {
          const char* const scale = scales + v * sizeof(Vec);
          Vec product = __builtin_convertvector(sums[v], Vec);
          if constexpr (kZeroPoints) product -= Vec(load_ints(scale + line_bytes)) * row->sum;
          const Vec factor = Vec(load_ints(scale)) * row->scale;
          store(total + v * kLanes, load(total + v * kLanes) + product * factor);
        }
        ++row, total += kStripColumns;
      };
      while (row < end && fetched < target) fetch(), add_row();
      while (fetched < target) fetch();
      while (row < end) add_row();
    }
  }
}

template <int kBits, int kRun, bool kZeroPoints>
void multiply_strip(const Layout& layout, RoundedRows x, const Task& task) {
  // A vector of columns takes 8 registers, or 16 if its bytes are split. AVX2 spills some of two,
  // but shares the rows' broadcasts: that gained 14% at 128 rows on Skylake, and 27% at 8.
#if defined(__AVX512F__) || defined(__aarch64__)
  constexpr int kVectors = RunWeights<kBits, kRun, 1>::kSplit ? 1 : 3;
#else
  constexpr int kVectors = kBits == 4 ? 2 : 1;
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

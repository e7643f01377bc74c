#include "cpu/kernels/bytes/panel.h"

#include "cpu/kernels/tile.h"

namespace fuseline::cpu::FUSELINE_ISA::bytes {
namespace {

// The vectors in a row of the sums. With 16 registers, six rows of two leave four for the operands.
#if defined(__AVX512F__)
constexpr int kVectors = 3;
#elif defined(__aarch64__)
constexpr int kVectors = 4;
#else
constexpr int kVectors = 2;
#endif
constexpr int kColumns = kVectors * kLanes, kStrips = ceil_div(kColumns, kStripColumns);
constexpr int kUnroll = 4;
constexpr int kNearLead = 2048;  // how far ahead a single tile fetches its weights

// Adds one step to a vector of sums, which with kSumsPairs are pairs of shorts.
FUSELINE_INLINE void add_step(Ints& sums, Ints weights, Ints x) {
#if defined(__AVX2__)
  // With all 16 registers in use, GCC would move the sums about and spill them.
  if constexpr (kSumsPairs) {
    asm volatile("vpaddw %1, %0, %0" : "+v"(sums) : "v"(dot_pairs(weights, x)));
  } else {
    sums = dot_bytes(sums, weights, x);
    asm volatile("" : "+v"(sums));
  }
#else
  sums = dot_bytes(sums, weights, x);
#endif
}

// A place in the strips that hold kColumns columns.
struct Columns {
  const char* strips[kStrips];

  FUSELINE_INLINE const char* at(int64_t offset, int v) const {
    return strips[v * kLanes / kStripColumns] + offset + v * kLanes % kStripColumns * 4;
  }
  FUSELINE_INLINE Ints step(int64_t step, int v) const {
    return load_ints(at(sizeof(StripHeader) + step * kStepBytes, v));
  }
  FUSELINE_INLINE void advance(int steps) {
#pragma GCC unroll 3
    for (int i = 0; i < kStrips; ++i) {
      const char* strip = strips[i] + steps * kStepBytes;
      pin(strip);
      strips[i] = strip;
    }
  }
};

// Memory that is fetched into the cache meanwhile, `pace` bytes for every kUnroll steps.
struct Stream {
  uintptr_t next;
  int64_t pace;

  FUSELINE_INLINE void fetch() {
    prefetch(next);
    if (__builtin_expect(pace > kLineBytes, false))
#pragma GCC unroll 12
      for (int line = 1; line < kUnroll * kColumns * 4 / kLineBytes; ++line)
        prefetch(next + line * kLineBytes);
    pin(next += pace);
  }
};

// The rows that the tile will end in. Fetching them all at once stalled MiniLM for 3% of its time
// on Skylake, so each run or block fetches one.
struct Destination {
  uintptr_t next, end;
  int64_t stride;

  FUSELINE_INLINE void fetch() {
    if (next >= end) return;
#pragma GCC unroll 3
    for (int at = 0; at < kColumns * 4; at += kLineBytes) prefetch(next + at);
    next += stride;
  }
};

template <int kRows>
using Sums = Ints[kRows][kVectors];

template <int kRows, int kCount>
FUSELINE_INLINE void accumulate(Sums<kRows>& sums, const char*& rows, Columns& columns) {
#pragma GCC unroll 4
  for (int step = 0; step < kCount; ++step) {
    Ints weights[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v)
      weights[v] = columns.step(step, v) ^ (kDotIsSigned ? int32_t(0x80808080) : 0);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const Ints x = splat_bytes(rows + r * kBlock + 4 * step);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) add_step(sums[r][v], weights[v], x);
    }
  }
  pin(rows += 4 * kCount);
  columns.advance(kCount);
}

// Calls `body(r, v)` for each vector of the sums.
template <int kRows, class Body>
FUSELINE_INLINE void each(Body body) {
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) body(r, v);
}

template <int kRows>
FUSELINE_INLINE void add_blocks(Sums<kRows>& sums, RowTile& tile, Columns columns, Stream stream,
                                Destination destination) {
  for (int block = 0; block < tile.blocks; ++block) {
    const char* rows = tile.bytes(block);
    destination.fetch();
#pragma GCC unroll 1
    for (int step = 0; step < kSteps; step += kUnroll) {
      accumulate<kRows, kUnroll>(sums, rows, columns);
      stream.fetch();
    }
  }
}

// Not inline, so that nothing else competes for the registers.
template <int kRows>
[[gnu::noinline]] void add_runs(Sums<kRows>& sums, RowTile& tile, const Columns& start,
                                Stream stream, const Destination& first_row) {
  Columns columns = start;
  Destination destination = first_row;
  const char* const bytes = tile.bytes();
  for (const Run *run = tile.runs(), *end = run + tile.run_count; run < end; ++run) {
    Sums<kRows> pairs;
    each<kRows>([&](int r, int v)
                    __attribute__((always_inline)) { pairs[r][v] = splat_bytes(run->starts + r); });
    destination.fetch();
    const char* rows = bytes + run->offset;
    const char* const last = rows + 4 * run->steps;
    if (__builtin_expect(run->steps >= kUnroll, true)) {
      do {
        accumulate<kRows, kUnroll>(pairs, rows, columns);
        stream.fetch();
      } while (rows < last);
    } else {
      do accumulate<kRows, 1>(pairs, rows, columns);
      while (rows < last);
    }
    Ints factors{};
    each<kRows>([&](int r, int v) __attribute__((always_inline)) {
      if (v == 0) factors = splat_bytes(run->factors + r);
      sums[r][v] = Ints(Bits(sums[r][v]) + Bits(dot_shorts(pairs[r][v], factors)));
    });
    asm volatile("" ::: "memory");  // the registers are for the pairs
  }
}

FUSELINE_INLINE void add_outliers(Ints (*sums)[kVectors], RowTile& tile, Columns columns) {
  for (const Outlier *it = tile.outliers(), *end = it + tile.outlier_count; it < end; ++it)
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Ints weights = columns.step(it->step, v);
      const Ints terms = dot_shorts(widen_bytes<false, 0>(weights), splat_bytes(it->even)) +
                         dot_shorts(widen_bytes<false, 1>(weights), splat_bytes(it->odd));
      sums[it->row][v] = Ints(Bits(sums[it->row][v]) + Bits(terms));
    }
}

// Takes off the zero points, which may wrap on the way, and scales. It adds the bias too,
// unless there is a grid to round to first.
template <int kRows>
FUSELINE_INLINE void finish(const Sums<kRows>& sums, const RowTile& tile, const Panel& panel,
                            Columns columns, int64_t vectors, float* out, int64_t out_stride) {
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    if (kStrips > 1 && v >= vectors) break;
    const auto header = [&](size_t offset) { return load_ints(columns.at(offset, v)); };
    const Vec scales = Vec(header(offsetof(StripHeader, scales)));
    const Vec biases = panel.grid ? Vec{} : Vec(header(offsetof(StripHeader, biases)));
    const Ints offsets = panel.centre - header(offsetof(StripHeader, zero_points));
    Bits totals[kRows];
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) totals[r] = Bits(sums[r][v]);
    if (__builtin_expect(any(offsets), false))
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) totals[r] += Bits(offsets) * uint32_t(tile.sums[r]);
    const Bits shifted =
        kSumsPairs ? Bits{} : Bits(header(offsetof(StripHeader, sums))) * uint32_t(tile.shift);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r)
      store(out + r * out_stride + v * kLanes,
            __builtin_convertvector(Ints(totals[r] + shifted), Vec) * (scales * tile.scales[r]) +
                biases);
  }
}

template <int kRows>
void multiply_rows(RowTile& tile, const Panel& panel, Stream stream, OutRows out, OutRows last) {
  const int64_t stride = strip_bytes(tile.blocks), width = panel.strips * kStripColumns;
  for (int64_t first = 0; first < width; first += kColumns) {
    Columns columns;
    for (int i = 0; i < kStrips; ++i)  // past the last strip, that one is read again
      columns.strips[i] = panel.weights + first % kStripColumns * 4 +
                          least(first / kStripColumns + i, panel.strips - 1) * stride;
    const uintptr_t corner = reinterpret_cast<uintptr_t>(last.data) + 4 * first;
    const Destination destination{corner, corner + 4 * kRows * last.stride, 4 * last.stride};
    Sums<kRows> sums;
    each<kRows>([&](int r, int v)
                    __attribute__((always_inline)) { sums[r][v] = tile.starts[r] + Ints{}; });
    if constexpr (kSumsPairs) {
      add_runs<kRows>(sums, tile, columns, stream, destination);
      add_outliers(sums, tile, columns);
    } else {
      add_blocks<kRows>(sums, tile, columns, stream, destination);
    }
    finish<kRows>(sums, tile, panel, columns, (width - first) / kLanes, out.data + first,
                  out.stride);
    stream.next += stream.pace * (stride / (kUnroll * kStepBytes));
  }
}

void round_and_add_bias(const RowTile& tile, const Panel& panel, OutRows out) {
  const Grid grid = panel.grid;
  for (int64_t column = 0; column < panel.strips * kStripColumns; column += kLanes) {
    const char* strip = panel.weights + column / kStripColumns * strip_bytes(tile.blocks);
    const Vec biases =
        Vec(load_ints(strip + offsetof(StripHeader, biases) + column % kStripColumns * 4));
    for (int64_t row = 0, rows = tile.rows; row < rows; ++row) {
      float* at = out.data + row * out.stride + column;
      store(at, grid.rounded(load(at)) + biases);
    }
  }
}

constexpr void (*kByRows[kRowsPerTile])(RowTile&, const Panel&, Stream, OutRows, OutRows) = {
    multiply_rows<1>, multiply_rows<2>, multiply_rows<3>,
    multiply_rows<4>, multiply_rows<5>, multiply_rows<6>};

}  // namespace

Panel::Panel(const char* weights, int64_t strips, int64_t blocks, int32_t centre, Grid grid,
             int64_t tiles)
    : weights(weights), strips(strips), centre(centre), grid(grid) {
  const uint32_t bytes = strips * strip_bytes(blocks), count = tiles;
  lead = count == 1 && kStrips == 1 ? kNearLead : bytes;
  share = bytes / count;
  pace = (kUnroll * kColumns * 4 + count - 1) / count;
}

void multiply(RowTile& tile, const Panel& panel, int64_t turn, OutRows out, OutRows last) {
  const Stream stream{reinterpret_cast<uintptr_t>(panel.weights) + panel.lead + turn * panel.share,
                      panel.pace};
  kByRows[tile.rows - 1](tile, panel, stream, out, last);
  if (panel.grid) round_and_add_bias(tile, panel, out);
}

}  // namespace fuseline::cpu::FUSELINE_ISA::bytes

// AVX2's product for a whole strip, in as few instructions as it can be done.
//
// On a core of its own, gemm.cpp's loop keeps the multipliers busy too. Beside a busy hyperthread,
// as in most virtual machines, a thread may issue only three instructions a cycle. Here a step of
// 12 multiply-adds takes 20 in place of 27, which on Zen 3 gave 85 GFLOP/s in place of 72.
#include "cpu/kernels/tile.h"

namespace fuseline::cpu::FUSELINE_ISA {

#if defined(__AVX2__) && !defined(__AVX512F__)
namespace {

constexpr int kUnroll = 8;  // 16 was no faster

// Each turn of the unrolled loop fetches `lines` lines, `step` bytes apart.
struct Fetching {
  uintptr_t next;
  int64_t lines, step;
};

// Fetches the lines that the tile will store to, and the first that the next tile will read. It
// gained 2% at 1,024 rows on Zen 3.
template <int kRows>
FUSELINE_INLINE void prefetch_edges(const Product& p, int64_t row) {
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
    const float* out = p.destination + (row + r) * p.destination_stride;
    prefetch(reinterpret_cast<uintptr_t>(out));
    prefetch(reinterpret_cast<uintptr_t>(out) + 4 * (kBestStrip - 1));
    const uintptr_t next =
        reinterpret_cast<uintptr_t>(p.a) + (row + kRows + r) * p.a_row_stride * 4;
    prefetch<kL1>(next);
    prefetch<kL1>(next + kLineBytes);
  }
}

// The depth is the unit stride of `a`, or with `kTransposed` its rows are.
template <int kRows, WeightFormat kFormat, bool kTransposed>
void tiles(const Product& product, int64_t first_row, int64_t count, Fetching& fetching) {
  constexpr int64_t kRowBytes = kBestStrip * weight_bytes(kFormat);
  constexpr int kPointers = kTransposed ? 1 : kRows;
  const Product p = product;  // a copy, which no store can change
  auto [upcoming, lines, pace] = fetching;
  const int64_t a_step = kTransposed ? p.a_depth_stride * 4 : 4;
  for (int64_t row = first_row; count > 0; --count, row += kRows) {
    Tile<kRows, kBestStrip / kLanes> tile;
    tile.start(p, row, 0);
    if (p.destination) prefetch_edges<kRows>(p, row);
    const char* a[kPointers];
#pragma GCC unroll 4
    for (int r = 0; r < kPointers; ++r)
      a[r] = reinterpret_cast<const char*>(p.a + (row + r) * p.a_row_stride);
    const char* b = static_cast<const char*>(p.b);

    const auto advance = [&](int steps) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int k = 0; k < steps; ++k) {
        const auto at = [&](int r) { return kTransposed ? a[0] + 4 * r : a[r] + 4 * k; };
        tile.template accumulate<kFormat>(at, b + k * kRowBytes);
        if constexpr (kTransposed) {
          // Attention's values lie too far apart to stay in L1; this gained it 2% on Zen 3.
          prefetch<kL1>(reinterpret_cast<uintptr_t>(a[0]) + kUnroll * a_step);
          pin(a[0] += a_step);
        }
      }
      if constexpr (!kTransposed)
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) pin(a[r] += steps * a_step);
      pin(b += steps * kRowBytes);
    };
    for (int64_t left = p.depth / kUnroll; left > 0; --left) {
      advance(kUnroll);
      if constexpr (!kTransposed)
        for (int64_t line = lines; line > 0; --line, upcoming += pace) prefetch(upcoming);
    }
#pragma GCC unroll 1
    for (int64_t left = p.depth % kUnroll; left > 0; --left) advance(1);
    tile.finish(p, row, 0);
  }
  fetching.next = upcoming;
}

using Tiles = void (*)(const Product&, int64_t, int64_t, Fetching&);

template <WeightFormat kFormat, bool kTransposed>
constexpr Tiles kByRows[kTileRows] = {
    tiles<1, kFormat, kTransposed>, tiles<2, kFormat, kTransposed>, tiles<3, kFormat, kTransposed>,
    tiles<4, kFormat, kTransposed>};
constexpr const Tiles* kByFormat[] = {kByRows<kFp32, false>, kByRows<kFp16, false>,
                                      kByRows<kBf16, false>};

}  // namespace

bool multiply_unrolled(const Product& p) {
  if (p.b_stride != kBestStrip || p.columns <= kBestStrip - kLanes) return false;
  const bool transposed = p.a_depth_stride != 1;
  if (transposed && (p.a_row_stride != 1 || p.b_format != kFp32)) return false;

  const auto [count, height, taller] = split_evenly(p.rows, kTileRows);
  Fetching fetching{p.upcoming, 0, 0};
  if (p.upcoming_bytes) {
    const int64_t bytes = ceil_div(p.upcoming_bytes, count * most(p.depth / kUnroll, 1));
    fetching.lines = ceil_div(bytes, kLineBytes);
    fetching.step = ceil_div(bytes, fetching.lines);
  }
  const Tiles* by_rows = transposed ? kByRows<kFp32, true> : kByFormat[p.b_format];
  if (taller) by_rows[height](p, 0, taller, fetching);
  by_rows[height - 1](p, taller * (height + 1), count - taller, fetching);
  return true;
}
#else
bool multiply_unrolled(const Product&) { return false; }
#endif

}  // namespace fuseline::cpu::FUSELINE_ISA

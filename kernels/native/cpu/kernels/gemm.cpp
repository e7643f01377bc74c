#include "cpu/kernels/gemm.h"

#include "cpu/kernels/tile.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace {

// The vectors in a row of a tile. Its sums, a row of `b` and one of `a` must fit the registers.
constexpr int widest(int rows) {
#if defined(__AVX512F__)
  return rows ? 3 : 0;
#elif defined(__aarch64__)
  return rows <= 2 ? 12 : 4;
#else
  return rows <= 2 ? 6 : rows <= 4 ? 3 : 2;
#endif
}
constexpr int kMaxRows = kLanes == 16 ? 8 : 6, kMaxVectors = widest(1);

// How far ahead packed weights move from L2 to L1; it gained 10% at one row.
constexpr int kLead = 8 * kStrip * sizeof(float);

struct Stream {
  uintptr_t next;
  int64_t step;
};

template <int kRows, int kVectors, WeightFormat kFormat, bool kStreams>
void multiply_tile(const Product& p, int64_t row, int64_t column, Stream& stream) {
  constexpr int kLines = ceil_div(kVectors * kLanes * weight_bytes(kFormat), kLineBytes);
  Tile<kRows, kVectors> tile;
  tile.start(p, row, column);

  const int64_t a_stride = p.a_row_stride * 4, a_step = p.a_depth_stride * 4;
  const int64_t b_step = p.b_stride * weight_bytes(kFormat);
  const auto* a = reinterpret_cast<const char*>(p.a + row * p.a_row_stride);
  const char* bases[] = {a, a + 3 * a_stride, a + 6 * a_stride};
  const char* b = static_cast<const char*>(p.b) + column * weight_bytes(kFormat);
  auto [upcoming, pace] = stream;
#pragma GCC unroll 2
  for (int64_t left = p.depth; left > 0; --left) {
    tile.template accumulate<kFormat>([&](int r) { return bases[r / 3] + r % 3 * a_stride; }, b);
    b += b_step;
#pragma GCC unroll 3
    for (int i = 0; i < (kRows + 2) / 3; ++i) pin(bases[i] += a_step);
    if constexpr (kStreams) {
#pragma GCC unroll 3
      for (int line = 0; line < kLines; ++line) {
        prefetch(upcoming + line * kLineBytes);
        prefetch<kL1>(reinterpret_cast<uintptr_t>(b) + kLead + line * kLineBytes);
      }
      upcoming += pace;
    }
  }
  stream.next = upcoming;
  tile.finish(p, row, column);
}

using TileFunction = void (*)(const Product&, int64_t, int64_t, Stream&);

struct TileTable {
  TileFunction of[kMaxRows * kMaxVectors];  // by rows, then vectors
};

template <WeightFormat kFormat, bool kStreams, int kRows, int kVectors>
constexpr TileFunction tile_if_it_fits() {
  if constexpr (kVectors <= widest(kRows)) return multiply_tile<kRows, kVectors, kFormat, kStreams>;
  return nullptr;
}

template <WeightFormat kFormat, bool kStreams, int... i>
constexpr TileTable make_tiles(std::integer_sequence<int, i...>) {
  return {{tile_if_it_fits<kFormat, kStreams, i / kMaxVectors + 1, i % kMaxVectors + 1>()...}};
}

constexpr std::make_integer_sequence<int, kMaxRows * kMaxVectors> kEachTile;
constexpr TileTable kCachedTiles = make_tiles<kFp32, false>(kEachTile);
constexpr TileTable kStreamingTiles[] = {make_tiles<kFp32, true>(kEachTile),
                                         make_tiles<kFp16, true>(kEachTile),
                                         make_tiles<kBf16, true>(kEachTile)};

}  // namespace

void multiply(const Product& p) {
  if (p.rows == 0 || multiply_unrolled(p)) return;
  const auto [count, height, taller] = split_evenly(p.rows, kMaxRows);
  const int64_t vectors = ceil_div(p.columns, kLanes);
  const int64_t width = widest(height + (taller > 0));
  Stream stream{p.upcoming, 0};
  if (p.upcoming_bytes)
    stream.step = ceil_div(p.upcoming_bytes, count * ceil_div(vectors, width) * most(p.depth, 1));
  const TileTable& tiles =
      p.upcoming_bytes || p.b_format != kFp32 ? kStreamingTiles[p.b_format] : kCachedTiles;
  for (int64_t i = 0, row = 0; i < count; ++i) {
    const int64_t rows = height + (i < taller);
    for (int64_t v = 0; v < vectors; v += width)
      tiles.of[(rows - 1) * kMaxVectors + least(width, vectors - v) - 1](p, row, v * kLanes,
                                                                         stream);
    row += rows;
  }
}

}  // namespace fuseline::cpu::FUSELINE_ISA

#include "cpu/kernels/gemm.h"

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
constexpr int kMaxVectors = widest(1);

// How far ahead packed weights move from L2 to L1; it gained 10% at one row.
constexpr int kLead = 8 * kStrip * sizeof(float);

struct Stream {
  uintptr_t next;
  int64_t step;
};

// Keeps the compiler from giving each row a pointer of its own, and running out of registers.
template <class T>
FUSELINE_INLINE void pin(T& value) {
  asm("" : "+r"(value));
}

template <int kRows, int kVectors, bool kStreams>
void tile(const Product& p, int64_t row, int64_t column, Stream& stream) {
  constexpr int kLines = ceil_div(kVectors * sizeof(Vec), kLineBytes);
  Vec sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 12
    for (int v = 0; v < kVectors; ++v)
      sums[r][v] = p.start ? load(p.start + (row + r) * kStrip + column + v * kLanes) : Vec{};

  const int64_t a_stride = p.a_row_stride * 4, a_step = p.a_depth_stride * 4, b_step = p.b_stride;
  const auto* a = reinterpret_cast<const char*>(p.a + row * p.a_row_stride);
  const char* bases[] = {a, a + 3 * a_stride, a + 6 * a_stride};
  const float* b = p.b + column;
  auto [upcoming, pace] = stream;
#pragma GCC unroll 2
  for (int64_t left = p.depth; left > 0; --left) {
    Vec weights[kVectors];
#pragma GCC unroll 12
    for (int v = 0; v < kVectors; ++v) weights[v] = load(b + v * kLanes);
    b += b_step;
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const float x = *reinterpret_cast<const float*>(bases[r / 3] + r % 3 * a_stride);
#pragma GCC unroll 12
      for (int v = 0; v < kVectors; ++v) sums[r][v] += x * weights[v];
    }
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

  if (p.bias)
#pragma GCC unroll 12
    for (int v = 0; v < kVectors; ++v)
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) sums[r][v] += load(p.bias + column + v * kLanes);
  float* const c = p.c + row * p.c_stride + column;
  const int64_t c_stride = p.c_stride;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 12
    for (int v = 0; v < kVectors; ++v) store(c + r * c_stride + v * kLanes, sums[r][v]);
}

using Tile = void (*)(const Product&, int64_t, int64_t, Stream&);

struct Tiles {
  Tile of[kTileRows * kMaxVectors];  // by rows, then vectors
};

template <bool kStreams, int kRows, int kVectors>
constexpr Tile tile_if_it_fits() {
  if constexpr (kVectors <= widest(kRows)) return tile<kRows, kVectors, kStreams>;
  return nullptr;
}

template <bool kStreams, int... i>
constexpr Tiles make_tiles(std::integer_sequence<int, i...>) {
  return {{tile_if_it_fits<kStreams, i / kMaxVectors + 1, i % kMaxVectors + 1>()...}};
}

constexpr std::make_integer_sequence<int, kTileRows * kMaxVectors> kEachTile;
constexpr Tiles kTiles[] = {make_tiles<false>(kEachTile), make_tiles<true>(kEachTile)};

}  // namespace

void multiply(const Product& p) {
  if (p.rows == 0) return;
  // The tiles differ by one row at most, since a short one would wait for its own sums.
  const int64_t count = ceil_div(p.rows, kTileRows), vectors = ceil_div(p.columns, kLanes);
  const int64_t height = p.rows / count, taller = p.rows % count;
  const int64_t width = widest(height + (taller > 0));
  Stream stream{p.upcoming, 0};
  if (p.upcoming_bytes)
    stream.step = ceil_div(p.upcoming_bytes, count * ceil_div(vectors, width) * most(p.depth, 1));
  const Tiles& tiles = kTiles[p.upcoming_bytes > 0];
  for (int64_t i = 0, row = 0; i < count; ++i) {
    const int64_t rows = height + (i < taller);
    for (int64_t v = 0; v < vectors; v += width)
      tiles.of[(rows - 1) * kMaxVectors + least(width, vectors - v) - 1](p, row, v * kLanes,
                                                                         stream);
    row += rows;
  }
}

}  // namespace fuseline::cpu::FUSELINE_ISA

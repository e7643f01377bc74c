#include "cpu/kernels/projection.h"

#include "cpu/kernels/epilogue.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace {

// On Zen 4, depth blocks of 128 to 1024 were within 3% of each other. Two of this many weights, the
// one in use and the one being fetched, fit the smallest L2 that comes with AVX2.
constexpr int64_t kBlockWeights = 384 * kStrip;
// With few rows the weights' arrival sets the pace, and short blocks start fetching them sooner.
constexpr int64_t kFewRows = 32, kShortDepthBlock = 128;
// 400 KB of rows. Half and twice as many were 5 to 10% slower at a depth of 3072, on Zen 4.
// AVX2 often comes with half that L2: on Zen 3, 200 KB was 2% faster than 400 at 1,024 rows.
constexpr int64_t kBlockFloats = kLanes == 8 ? 50'000 : 100'000, kMinRows = 64;
// Widening a strip once costs 3% at 128 rows on Zen 3, and 25% at 16.
constexpr int64_t kRowsToWiden = 48;

// Otherwise each tile widens the weights again as it loads them. AMD's cores convert fp16 beside
// the multiplies, so there that is free; on others the two take turns.
bool widens_once(WeightFormat format, int64_t rows) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if (format == kFp16 && __builtin_cpu_is("amd")) return false;
#endif
  return format != kFp32 && rows >= kRowsToWiden;
}

template <WeightFormat kFormat>
void widen(const char* weights, int64_t count, float* panel) {
  const int64_t vectors = count / kLanes;
#pragma GCC unroll 4
  for (int64_t v = 0; v < vectors; ++v)
    store(panel + v * kLanes, load_weights<kFormat>(weights, v));
}

// Widens `b` once for all the tiles. Not inline, so that only its callers pay for the stack.
[[gnu::noinline]] void multiply_widened(Product product) {
  alignas(kLineBytes) float panel[kBlockWeights];
  const auto convert = product.b_format == kFp16 ? widen<kFp16> : widen<kBf16>;
  convert(static_cast<const char*>(product.b), product.depth * product.b_stride, panel);
  product.b = panel, product.b_format = kFp32;
  multiply(product);
}

// A block of rows, and where its strip of the output starts.
struct Rows {
  int64_t count;
  const float* x;
  int64_t x_stride;
  float* out;
};

// Multiplies the rows by one strip, while the weights that follow it are fetched. The result goes
// to `sums`, or with `to_output` straight to the output.
void multiply_strip(const Projection& p, Rows rows, const char* strip, int64_t columns, float* sums,
                    bool to_output) {
  const int64_t longest =
      rows.count <= kFewRows ? kShortDepthBlock : kBlockWeights / p.layout.strip;
  const int64_t blocks = most(1, ceil_div(p.depth, longest)), step = ceil_div(p.depth, blocks);
  const int64_t row_bytes = columns * weight_bytes(p.layout.format);
  const char* weights = strip + columns * sizeof(float);
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = block * step, count = least(step, p.depth - first);
    Product product{rows.count, count,   columns, rows.x + first,         rows.x_stride,
                    1,          weights, columns, block ? sums : nullptr, sums,
                    columns};
    weights += count * row_bytes;
    product.b_format = p.layout.format;
    product.upcoming = reinterpret_cast<uintptr_t>(weights);
    product.upcoming_bytes = step * row_bytes;
    if (block == blocks - 1) {
      product.bias = reinterpret_cast<const float*>(strip);
      product.destination = rows.out, product.destination_stride = p.width;
      if (to_output) product.c = rows.out, product.c_stride = p.width;
    }
    if (widens_once(p.layout.format, rows.count))
      multiply_widened(product);
    else
      multiply(product);
  }
}

}  // namespace

StripLayout read_layout(CpuCall& call) {
  const StripLayout layout{call.size(), WeightFormat(call.size(kBf16))};
  require(layout.strip == kStrip || layout.strip == kStrip / 2, "strips are 24 or 48 wide");
  return layout;
}

void Projection::run(const float* x, int64_t x_stride, int64_t first_row, int64_t rows,
                     int64_t strip) const {
  alignas(kLineBytes) float sums[kMaxBlockRows * kStrip], factors[kMaxBlockRows * kStrip];
  const int64_t first_column = strip * layout.strip, corner = first_row * width + first_column;
  const int64_t columns = least(layout.strip, width - first_column),
                padded = round_up(columns, layout.padding());
  const char* packed = weights + column_bytes() * first_column * (gated ? 2 : 1);
  const Rows block{rows, x + first_row * x_stride, x_stride, out + corner};

  const bool plain = activation == kIdentity && !gated && !preactivation && columns == padded;
  multiply_strip(*this, block, packed, padded, sums, plain);
  if (plain) return;
  if (gated) multiply_strip(*this, block, packed + column_bytes() * padded, padded, factors, false);
  if (preactivation)
    apply_epilogue(kIdentity,
                   {rows, columns, padded, sums, nullptr, preactivation + corner, width});
  apply_epilogue(activation,
                 {rows, columns, padded, sums, gated ? factors : nullptr, out + corner, width});
}

int64_t block_rows(int64_t rows, int64_t depth, int64_t strips) {
  // The block stays in L2 from strip to strip, unless so few rows would leave the weights too
  // little time to arrive.
  const int64_t cached = least(kMaxBlockRows, most(kMinRows, kBlockFloats / most(depth, 1)));
  // Three tasks for each core even out the load, as long as each still has two tiles.
  const int64_t shared = least(ceil_div(3 * core_count(), strips), rows / (2 * kTileRows));
  const int64_t blocks = most(ceil_div(rows, cached), shared);
  return least(kMaxBlockRows, round_up(ceil_div(rows, blocks), kTileRows));
}

}  // namespace fuseline::cpu::FUSELINE_ISA

// 4-bit and 8-bit weights with a scale for each block, as cpu/block_packing.py lays them out.
//
// A matrix is a sequence of strips of 48 columns; the last is padded to a multiple of 16. A strip
// is a sequence of lines, each with 32 bits for every column. The biases come first. Then each
// block has its scales, its zero points if there are any, and its steps, padded to whole runs.
//
// The integers are moved up by half their range. A step's four bytes are the next four terms. With
// 4 bits those are in the low nibbles, and the four after them are in the high ones.
#pragma once

#include "cpu/kernels/dot.h"

namespace fuseline::cpu::FUSELINE_ISA::blocks {

constexpr int kStripColumns = 48, kPadding = 16;
// A run is the terms that are summed as integers. Small blocks have short ones.
constexpr int kShortRun = 16, kLongRun = 32;

struct Layout {
  int64_t depth, block, bits;
  bool has_zero_points;

  int64_t run() const { return block <= kShortRun ? kShortRun : kLongRun; }
  // The number of runs in the first `terms` terms of a block.
  int64_t block_runs(int64_t terms) const { return ceil_div(terms, run()); }
  int64_t runs() const { return depth / block * block_runs(block) + block_runs(depth % block); }
  int64_t header_lines() const { return 1 + has_zero_points; }
  int64_t lines() const {
    return 1 + ceil_div(depth, block) * header_lines() + runs() * run() * bits / 32;
  }
};

inline Layout read_layout(CpuCall& call) {
  const Layout layout{call.size(INT32_MAX), call.size(INT32_MAX), call.size(), call.size(1) == 1};
  require(layout.block > 0, "a block has no terms");
  require(layout.bits == 4 || layout.bits == 8, "integer weights have 4 or 8 bits");
  return layout;
}

struct Strip {
  const char* data;
  int64_t columns;  // with their padding

  int64_t line_bytes() const { return 4 * columns; }
};

// Neighbouring terms of one block.
struct Span {
  const char* scales;  // the zero points are the next line
  const char* steps;
  int64_t terms;
};

// Reads a strip from top to bottom, one span at a time.
template <int kBits>
class SpanReader {
 public:
  SpanReader(const Layout& layout, Strip strip)
      : block_(layout.block),
        line_bytes_(strip.line_bytes()),
        header_bytes_(layout.header_lines() * line_bytes_),
        block_bytes_(header_bytes_ + bytes_of(round_up(block_, layout.run()))),
        left_(layout.depth),
        scales_(strip.data + line_bytes_) {}

  bool done() const { return left_ == 0; }
  const char* position() const { return scales_ + bytes_of(within_); }

  // Up to `limit` terms, which is a multiple of 8.
  FUSELINE_INLINE Span next(int64_t limit) {
    const Span span{scales_, position() + header_bytes_,
                    least(limit, least(block_ - within_, left_))};
    left_ -= span.terms, within_ += span.terms;
    if (within_ == block_) scales_ += block_bytes_, within_ = 0;
    return span;
  }

 private:
  int64_t bytes_of(int64_t terms) const { return (terms * kBits >> 5) * line_bytes_; }

  const int64_t block_, line_bytes_, header_bytes_, block_bytes_;
  int64_t left_, within_ = 0;
  const char* scales_;
};

// How far ahead of their use weights are fetched from memory. It gained 25% at one row on Skylake,
// where a longer lead, or several streams, gained no more.
constexpr int kLeadBytes = 4096;

}  // namespace fuseline::cpu::FUSELINE_ISA::blocks

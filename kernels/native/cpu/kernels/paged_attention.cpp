// Implements problems/paged_attention.py. A task is a tile of one sequence's rows, for one group of
// heads.
//
// A step of few rows has too few tiles for the cores, so its keys are split among tasks as well.
#include "cpu/kernels/activations.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/tasks.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace {

constexpr int kPage = 32, kSpan = 4 * kPage;  // keys; Softmax takes in a span at a time
constexpr int kMaxHeadSize = 256, kTileQueries = 48;
constexpr int kFewRows = 16, kMostSplits = 8;

struct Step {
  int64_t rows, heads, groups, head_size, value_size, value_stride, window, table_width;
  float scale;
  View q, k, v;
  float *cache, *out;
  const int32_t *table, *sequences, *positions;

  int64_t page_floats() const { return kPage * (head_size + value_stride); }
  int64_t first_key(int64_t row) const { return window ? most(0, positions[row] + 1 - window) : 0; }

  // The keys of the page that holds a position. Its values follow them.
  float* page(int64_t row, int64_t position, int64_t group) const {
    const int64_t number = table[sequences[row] * table_width + position / kPage];
    return cache + (number * groups + group) * page_floats();
  }

  static const float* head(const View& view, int64_t row, int64_t head) {
    return reinterpret_cast<const float*>(view.data) + row * view.strides[0] +
           head * view.row_stride;
  }
};

// Returns the most keys that a row has.
int64_t check_places(const Step& step, int64_t pages, int64_t sequences) {
  for (int64_t i = 0; i < sequences * step.table_width; ++i)
    require(step.table[i] >= 0 && step.table[i] < pages,
            "the page table names a page that the cache does not have");
  int64_t longest = 0;
  for (int64_t row = 0; row < step.rows; ++row) {
    if (step.sequences[row] < 0) continue;
    const int64_t position = step.positions[row];
    require(step.sequences[row] < sequences && position >= 0 && position / kPage < step.table_width,
            "a row has no place in the page table");
    longest = most(longest, position + 1 - step.first_key(row));
  }
  return longest;
}

void append(const Step& step, int64_t row, int64_t group) {
  float* const page = step.page(row, step.positions[row], group);
  const int64_t slot = step.positions[row] % kPage;
  const float *k = Step::head(step.k, row, group), *v = Step::head(step.v, row, group);
  for (int64_t i = 0; i < step.head_size; ++i) page[i * kPage + slot] = k[i];
  __builtin_memcpy(page + kPage * step.head_size + slot * step.value_stride, v,
                   step.value_size * sizeof(float));
}

// What one query has made of some of its keys: the highest score, the sum of the weights below
// that, and the sum of the values so weighted.
struct Partial {
  float peak, weight;
  const float* total;
};

// Writes the mean of the values over all of a query's keys.
void join(const Step& step, const Partial* parts, int64_t count, float* out) {
  float peak = -kInfinity, weight = 0, shares[kMostSplits];
  for (int64_t i = 0; i < count; ++i) peak = parts[i].peak > peak ? parts[i].peak : peak;
  for (int64_t i = 0; i < count; ++i) {
    shares[i] = decay(splat(parts[i].peak - peak))[0];
    weight += shares[i] * parts[i].weight;
  }
  for (int64_t at = 0; at < step.value_size; at += kLanes) {
    Vec total{};
    for (int64_t i = 0; i < count; ++i) total += shares[i] * load(parts[i].total + at);
    store(out + at, total / weight, step.value_size - at);
  }
}

// An online Softmax for the queries `first` to `first + count`, which are numbered through the
// heads of one group, row after row.
class QueryTile {
 public:
  QueryTile(const Step& step, int64_t group, int64_t first, int64_t count)
      : step_(step), group_(group), first_(first), count_(count) {
    for (int64_t i = 0; i < count; ++i) {
      const float* q = Step::head(step.q, row(i), head(i));
      for (int64_t at = 0; at < step.head_size; at += kLanes)
        store(q_[i] + at, load(q + at, step.head_size - at) * step.scale);
      for (int64_t at = 0; at < step.value_stride; at += kLanes) store(total(i) + at, Vec{});
      peaks_[i] = -kInfinity, weights_[i] = 0;
      starts_[i] = step.first_key(row(i)), ends_[i] = step.positions[row(i)] + 1;
      start_ = least(start_, starts_[i]), end_ = most(end_, ends_[i]);
    }
  }

  int64_t row(int64_t i) const { return (first_ + i) / members(); }
  int64_t head(int64_t i) const { return group_ * members() + (first_ + i) % members(); }
  Partial partial(int64_t i) { return {peaks_[i], weights_[i], total(i)}; }

  void absorb(int64_t split, int64_t splits) {
    const int64_t first_page = start_ / kPage, pages = ceil_div(end_, kPage) - first_page;
    const int64_t end = least(end_, (first_page + pages * (split + 1) / splits) * kPage);
    for (int64_t key = (first_page + pages * split / splits) * kPage; key < end; key += kSpan) {
      const int64_t count = least(kSpan, end - key);
      score(key, count);
      for (int64_t i = 0; i < count_; ++i) weigh(i, key, count);
      add_values(key, count, end);
    }
  }

 private:
  int64_t members() const { return step_.heads / step_.groups; }
  float* total(int64_t i) { return totals_ + i * step_.value_stride; }
  const float* page(int64_t key) const { return step_.page(row(0), key, group_); }

  // Pages lie anywhere, so each product fetches what a later one reads.
  void score(int64_t first_key, int64_t count) {
    for (int64_t at = 0; at < count; at += kPage) {
      const float* keys = page(first_key + at);
      Product product{count_, step_.head_size, kPage,   q_[0],           kMaxHeadSize, 1,
                      keys,   kPage,           nullptr, scores_[0] + at, kSpan};
      product.upcoming = uintptr_t(keys + kPage * step_.head_size);
      product.upcoming_bytes = kPage * step_.value_stride * sizeof(float);
      multiply(product);
    }
  }

  // Turns a query's scores into weights. The scores of keys that it does not see may be NaN.
  void weigh(int64_t i, int64_t first_key, int64_t count) {
    float* const scores = scores_[i];
    const int32_t start = starts_[i] - first_key, end = least(ends_[i] - first_key, count);
    Vec peaks = splat(peaks_[i]);
    for (int32_t at = 0; at < count; at += kLanes) {
      const Ints key = lane_numbers(EachLane()) + at;
      const Vec seen = ((key >= start) & (key < end)) ? load(scores + at) : splat(-kInfinity);
      store(scores + at, seen);
      peaks = max(seen, peaks);
    }
    const float peak = max(peaks), baseline = peak == -kInfinity ? 0 : peak;
    Vec weights{};
    for (int64_t at = 0; at < count; at += kLanes) {
      const Vec weight = decay(load(scores + at) - baseline);
      store(scores + at, weight);
      weights += weight;
    }
    const Vec shrink = decay(splat(peaks_[i] - baseline));
    peaks_[i] = peak, weights_[i] = weights_[i] * shrink[0] + sum(weights);
    for (int64_t at = 0; at < step_.value_stride; at += kLanes)
      store(total(i) + at, load(total(i) + at) * shrink);
  }

  // Stops at the last key. An earlier sequence may have left NaN past it, and 0 * NaN is NaN.
  void add_values(int64_t first_key, int64_t count, int64_t end) {
    const int64_t stride = step_.value_stride, key_bytes = kPage * step_.head_size * sizeof(float);
    for (int64_t at = 0; at < count; at += kPage) {
      const float* values = page(first_key + at) + kPage * step_.head_size;
      const int64_t later = first_key + at + kSpan;
      for (int64_t column = 0; column < stride; column += kStrip) {
        Product product{count_,
                        least(kPage, count - at),
                        least(kStrip, stride - column),
                        scores_[0] + at,
                        kSpan,
                        1,
                        values + column,
                        stride,
                        totals_ + column,
                        totals_ + column,
                        stride};
        if (column == 0 && later < end)
          product.upcoming = uintptr_t(page(later)), product.upcoming_bytes = key_bytes;
        multiply(product);
      }
    }
  }

  const Step& step_;
  const int64_t group_, first_, count_;
  int64_t start_ = INT32_MAX, end_ = 0, starts_[kTileQueries], ends_[kTileQueries];
  float peaks_[kTileQueries], weights_[kTileQueries];
  alignas(kLineBytes) float q_[kTileQueries][kMaxHeadSize], scores_[kTileQueries][kSpan];
  alignas(kLineBytes) float totals_[kTileQueries * kMaxHeadSize];
};

// How many rows the tile has that starts at this one; none if the row is inside another tile.
int64_t tile_rows(const Step& step, int64_t row) {
  const int64_t most_rows = most(1, kTileQueries / (step.heads / step.groups));
  const auto continues = [&](int64_t r) {
    return r % most_rows != 0 && step.sequences[r] == step.sequences[r - 1];
  };
  if (step.sequences[row] < 0 || continues(row)) return 0;
  int64_t end = row + 1;
  while (end < step.rows && continues(end)) ++end;
  return end - row;
}

}  // namespace

void paged_attention(CpuCall& call) {
  const Shape rows = call.shape();
  Step step{};
  step.rows = rows.count;
  step.heads = call.size(INT32_MAX), step.groups = call.size(step.heads);
  require(rows.rank == 1 && step.groups > 0 && step.heads % step.groups == 0,
          "the heads do not fall into equal groups");
  step.head_size = call.size(kMaxHeadSize), step.value_size = call.size(kMaxHeadSize);
  step.value_stride = round_up(step.value_size, 16);
  step.scale = call.real();
  step.window = call.size(INT32_MAX);
  const int64_t pages = call.size(), sequences = call.size();
  step.table_width = call.size(INT32_MAX / kPage);
  step.q = call.matrices(rows, step.heads, step.head_size);
  step.k = call.matrices(rows, step.groups, step.head_size);
  step.v = call.matrices(rows, step.groups, step.value_size);
  step.cache = call.floats(pages, step.groups, step.page_floats());
  step.table = static_cast<int32_t*>(call.dense(sizeof(int32_t), sequences, step.table_width));
  step.sequences = static_cast<int32_t*>(call.dense(sizeof(int32_t), step.rows));
  step.positions = static_cast<int32_t*>(call.dense(sizeof(int32_t), step.rows));
  step.out = call.floats(step.rows, step.heads, step.value_size);
  const int64_t saved_floats = step.value_stride + 2;  // a total, a peak and a weight
  float* const saved =
      call.floats(least(step.rows, kFewRows) * step.heads, kMostSplits, saved_floats);

  const int64_t longest = check_places(step, pages, sequences);
  parallel_ranges(call, step.groups * step.rows, 8 * step.head_size, [&](int64_t i, int64_t end) {
    for (; i < end; ++i)
      if (step.sequences[i % step.rows] >= 0) append(step, i % step.rows, i / step.rows);
  });

  const int64_t members = step.heads / step.groups;
  const int64_t splits = step.rows > kFewRows ? 1 : least(kMostSplits, 1 + longest / kSpan);
  parallel(call, step.groups * step.rows * splits, [&](int64_t task) {
    // The last rows of a prompt take longest, so they start first.
    const int64_t split = task % splits, row = step.rows - 1 - task / splits % step.rows;
    const int64_t group = task / splits / step.rows, end = (row + tile_rows(step, row)) * members;
    for (int64_t first = row * members; first < end; first += kTileQueries) {
      const int64_t count = least(kTileQueries, end - first);
      QueryTile tile(step, group, first, count);
      tile.absorb(split, splits);
      for (int64_t i = 0; i < count; ++i) {
        const int64_t query = tile.row(i) * step.heads + tile.head(i);
        const Partial part = tile.partial(i);
        if (splits == 1) {
          join(step, &part, 1, step.out + query * step.value_size);
          continue;
        }
        float* const to = saved + (query * splits + split) * saved_floats;
        to[0] = part.peak, to[1] = part.weight;
        __builtin_memcpy(to + 2, part.total, step.value_stride * sizeof(float));
      }
    }
  });

  for (int64_t query = 0; query < step.rows * step.heads; ++query) {
    float* const out = step.out + query * step.value_size;
    if (step.sequences[query / step.heads] < 0) {
      __builtin_memset(out, 0, step.value_size * sizeof(float));
    } else if (splits > 1) {
      Partial parts[kMostSplits];
      for (int64_t split = 0; split < splits; ++split) {
        const float* from = saved + (query * splits + split) * saved_floats;
        parts[split] = {from[0], from[1], from + 2};
      }
      join(step, parts, splits, out);
    }
  }
}

}  // namespace fuseline::cpu::FUSELINE_ISA

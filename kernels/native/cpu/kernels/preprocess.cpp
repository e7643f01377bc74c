// Implements problems/vision.py. It reads only the four pixels around each sampled position.
#include "cpu/kernels/tasks.h"

namespace fuseline::cpu::FUSELINE_ISA {
namespace {

constexpr int kMaxChannels = 64;
constexpr int kColumns = 256;  // whose taps are worked out at a time

// In the order of `Coordinates` in problems/vision.py.
enum Coordinates { kHalfPixel, kPytorchHalfPixel, kAsymmetric, kAlignCorners, kUnresized };

struct Tap {
  int64_t below, above;  // offsets into the image
  float part;
};

struct Axis {
  int64_t source, size;
  float scale;
  Coordinates coordinates;

  float position(float index) const {
    if (coordinates == kAlignCorners) return index * float(source - 1) / float(most(size - 1, 1));
    if (coordinates == kAsymmetric || (coordinates == kPytorchHalfPixel && size == 1))
      return index / scale;
    return (index + 0.5f) / scale - 0.5f;
  }

  Tap tap(int64_t index, int64_t stride) const {
    if (coordinates == kUnresized) return {index * stride, index * stride, 0};
    float at = position(index);
    at = at > 0 ? (at < source - 1 ? at : source - 1) : 0;
    const int64_t below = least(at, source - 1);
    return {below * stride, least(below + 1, source - 1) * stride, at - below};
  }
};

Axis read_axis(CpuCall& call, Coordinates coordinates) {
  Axis axis{call.size(), call.size(), 0, coordinates};
  axis.scale = call.absent() ? double(axis.size) / most(axis.source, 1) : call.real();
  if (coordinates == kUnresized ? axis.source != axis.size : axis.source == 0 && axis.size > 0)
    refuse_request("an axis of %lld pixels can't be resized to %lld", (long long)axis.source,
                   (long long)axis.size);
  return axis;
}

struct Line {
  int64_t count;
  float scale, shift;
  float* out;
  int64_t out_stride;
};

template <class T>
void sample(const T* plane, Tap row, const Tap* columns, const Line line) {
  const T *upper = plane + row.below, *lower = plane + row.above;
  for (int64_t i = 0; i < line.count; ++i) {
    const auto [left, right, part] = columns[i];
    const float top = upper[left] * (1 - part) + upper[right] * part;
    const float bottom = lower[left] * (1 - part) + lower[right] * part;
    line.out[i * line.out_stride] =
        (top * (1 - row.part) + bottom * row.part) * line.scale + line.shift;
  }
}

template <class T>
void convert(const T* pixels, int64_t stride, const Line line) {
  // The compiler vectorises this where it knows the strides.
  const auto copy = [&](int64_t from, int64_t to) {
    for (int64_t i = 0; i < line.count; ++i)
      line.out[i * to] = pixels[i * from] * line.scale + line.shift;
  };
  if (line.out_stride == 1 && stride == 1) return copy(1, 1);
  if (line.out_stride == 1 && stride == 3) return copy(3, 1);
  copy(stride, line.out_stride);
}

template <class T>
void preprocess_as(CpuCall& call) {
  const int64_t batch = call.size(), count = call.size(kMaxChannels);
  int64_t channels[kMaxChannels], planes = 0;
  for (int64_t c = 0; c < count; ++c)
    planes = most(planes, (channels[c] = call.size(INT32_MAX)) + 1);
  const auto coordinates = Coordinates(call.size(kUnresized));
  const Axis y = read_axis(call, coordinates), x = read_axis(call, coordinates);
  const View image =
      call.view(sizeof(T), {2, {batch, planes}, batch && planes}, y.source, x.source);
  const View out = call.view(sizeof(float), {2, {batch, count}, batch && count}, y.size, x.size);
  const float *scales = call.floats(count), *shifts = call.floats(count);
  if (count == 0 || x.size == 0) return;

  const int64_t cost = count * x.size * (coordinates == kUnresized ? 1 : 8);
  parallel_ranges(call, batch * y.size, cost, [&](int64_t first, int64_t end) {
    Tap columns[kColumns];
    for (int64_t left = 0; left < x.size; left += kColumns) {
      const int64_t width = least(kColumns, x.size - left);
      for (int64_t i = 0; i < width; ++i) columns[i] = x.tap(left + i, image.column_stride);
      for (int64_t i = first; i < end; ++i) {
        const T* from = reinterpret_cast<const T*>(image.data) + i / y.size * image.strides[0];
        float* to = reinterpret_cast<float*>(out.data) + i / y.size * out.strides[0] +
                    i % y.size * out.row_stride + left * out.column_stride;
        const Tap row = y.tap(i % y.size, image.row_stride);
        for (int64_t c = 0; c < count; ++c) {
          const T* plane = from + channels[c] * image.strides[1];
          const Line line{width, scales[c], shifts[c], to + c * out.strides[1], out.column_stride};
          if (coordinates == kUnresized)
            convert(plane + row.below + columns[0].below, image.column_stride, line);
          else
            sample(plane, row, columns, line);
        }
      }
    }
  });
}

}  // namespace

void preprocess(CpuCall& call) {
  const bool bytes = call.size(1);
  (bytes ? preprocess_as<uint8_t> : preprocess_as<float>)(call);
}

}  // namespace fuseline::cpu::FUSELINE_ISA

#include "cuda/kernels.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <random>

#include "program/errors.h"

namespace fuseline::cuda {
namespace {

constexpr std::array<int64_t, 3> kMaxGrid = {INT_MAX, 65535, 65535};

// The driver copies as many bytes as each parameter has. On a little-endian host that makes eight
// bytes right for a 32-bit integer or a float too.
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

// The driver copies each parameter during the launch, or into the graph that is being captured.
union Parameter {
  uint64_t bits;
  CUtensorMap map;
};

uint64_t nonce() {
  static const uint64_t drawn = [] {
    std::random_device source;
    return std::uniform_int_distribution<uint64_t>(uint64_t(1) << 61, uint64_t(1) << 62)(source);
  }();
  return drawn;
}

uint64_t bits_of(const Argument& argument, const Invocation& size, const Addresses& addresses) {
  uint64_t bits = 0;
  switch (argument.kind) {
    case Argument::kInteger:
      return size[argument.extent];
    case Argument::kInput:
      return addresses.inputs[argument.slot] + size[argument.extent];
    case Argument::kOutput:
      return addresses.outputs[argument.slot] + size[argument.extent];
    case Argument::kWorkspace:
      return addresses.workspace[argument.slot] + size[argument.extent];
    case Argument::kNonce:
      return nonce();
    case Argument::kReal:
      std::memcpy(&bits, &argument.real, sizeof argument.real);
      [[fallthrough]];
    default:
      return bits;
  }
}

// Drivers up to 595 may set bit 85 in the map of a strided tensor under 128 KiB, and then TMA on
// Blackwell faults now and then. NVIDIA's release notes say to clear it. Hopper ignores the bit.
void mend_if_small(CUtensorMap& map, double last_row_offset) {
  if (last_row_offset < 128 * 1024) map.opaque[1] &= ~(uint64_t(1) << 21);
}

// This is work for the host alone, so it may happen while a graph is captured.
CUtensorMap encode(const TensorMap& map, CUdeviceptr start, const Invocation& size,
                   const Driver& driver, const std::string& entry) {
  constexpr int64_t kMaxStride = (int64_t(1) << 40) - 1;
  std::array<uint64_t, TensorMap::kMaxRank> shape, strides;
  std::array<uint32_t, TensorMap::kMaxRank> box, steps;
  steps.fill(1);
  CUtensorMap encoded{};
  double last_row_offset = 0;  // in bytes, which could overflow an integer
  for (size_t i = 0; i < map.axes.size(); ++i) {
    const int64_t length = size[map.axes[i].size], stride = size[map.axes[i].stride];
    if (length == 0) return encoded;
    if (length < 0 || length > INT_MAX || stride < 0 || stride > kMaxStride || stride % 16)
      throw GuardError("a tensor map of " + entry + " can't have an axis of " +
                       std::to_string(length) + " with a stride of " + std::to_string(stride) +
                       " bytes");
    shape[i] = length;
    strides[i] = stride;
    box[i] = uint32_t(map.axes[i].box);
    last_row_offset += double(length - 1) * double(stride);
  }
  driver.check(driver.cuTensorMapEncodeTiled(
                   &encoded, CUtensorMapDataType(map.data_type), uint32_t(map.axes.size()),
                   reinterpret_cast<void*>(start), shape.data(), strides.data() + 1, box.data(),
                   steps.data(), kNoInterleave, CUtensorMapSwizzle(map.swizzle), kFetch128Bytes,
                   kFillWithZeros),
               "encoding a tensor map for", entry);
  mend_if_small(encoded, last_row_offset);
  return encoded;
}

}  // namespace

Kernels::Kernels(const Program& program, Device& device) : device(device) {
  for (const std::string& cubin : program.cubins) modules_.push_back(device.load(cubin));
  for (const Bucket& bucket : program.buckets)
    for (const Launch& launch : bucket.launches) {
      if (!launch.code) throw KernelError(launch.entry + " has no device code");
      const DeviceCode& code = *launch.code;
      if (std::max(code.block, code.shared_bytes) > INT_MAX)
        throw KernelError(launch.entry + " asks for too many threads or too much shared memory");
      functions_[&launch] = modules_[code.cubin]->function(launch.entry, int(code.shared_bytes));
    }
}

void Kernels::start(const Invocation& size, const Addresses& addresses, CUstream stream) const {
  std::vector<Parameter> values;
  std::vector<void*> parameters;
  for (const Launch& launch : size.bucket->launches) {
    const DeviceCode& code = *launch.code;
    std::array<unsigned, 3> grid;
    for (size_t axis = 0; axis < grid.size(); ++axis) {
      const int64_t blocks = size[code.grid[axis]];
      if (blocks < 0 || blocks > kMaxGrid[axis])
        throw GuardError(launch.entry + " needs a grid of " + std::to_string(blocks) +
                         " blocks, and the limit is " + std::to_string(kMaxGrid[axis]));
      grid[axis] = unsigned(blocks);
    }
    if (!grid[0] || !grid[1] || !grid[2]) continue;  // the driver takes an empty grid for an error

    values.resize(launch.arguments.size());
    parameters.resize(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      const Argument& argument = launch.arguments[i];
      const uint64_t bits = bits_of(argument, size, addresses);
      // A misaligned vector access would take down the whole context.
      if (code.alignments[i] > 1 && int64_t(bits) % code.alignments[i])
        throw GuardError("argument " + std::to_string(i) + " of " + launch.entry +
                         " is not aligned to " + std::to_string(code.alignments[i]));
      if (argument.map)
        values[i].map = encode(*argument.map, bits, size, device.driver, launch.entry);
      else
        values[i].bits = bits;
      parameters[i] = &values[i];
    }
    device.driver.check(device.driver.cuLaunchKernel(
                            functions_.at(&launch), grid[0], grid[1], grid[2], unsigned(code.block),
                            1, 1, unsigned(code.shared_bytes), stream, parameters.data(), nullptr),
                        "launching", launch.entry);
  }
}

}  // namespace fuseline::cuda

"""Integer weights in the GEMM core: how a tile of them is widened, and how its sums are scaled."""

import triton
import triton.language as tl

# A small integer added to the bits of this float is added to its value. The conversion instruction
# has an eighth of an addition's throughput, or less.
_CARRIER, _CARRIER_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)


@triton.jit
def unpacked(pairs: tl.tensor) -> tl.tensor:
    """Each byte's two signed 4-bit integers, the low one first."""
    return tl.interleave(pairs << 4 >> 4, pairs >> 4)


@triton.jit
def _as_float(integers: tl.tensor) -> tl.tensor:
    return (integers.to(tl.int32) + _CARRIER_BITS).to(tl.float32, bitcast=True) - _CARRIER


@triton.jit
def widened(
    integers: tl.tensor, blocks: tl.tuple, first_weight: tl.tensor, k: tl.tensor
) -> tl.tensor:
    """A tile in fp32. Its rows are cut into runs, none of which crosses the end of a block."""
    N: tl.constexpr = integers.shape[0]
    K: tl.constexpr = integers.shape[1]
    RUNS: tl.constexpr = K // blocks.RUN
    column = tl.minimum(first_weight + tl.arange(0, N), blocks.columns - 1)
    block = tl.minimum((k + tl.arange(0, RUNS) * blocks.RUN) // blocks.LENGTH, blocks.last)
    at = column[:, None] + block.to(tl.int64)[None, :] * blocks.columns
    values = _as_float(tl.reshape(integers, (N, RUNS, blocks.RUN)))
    if blocks.zero_points is not None:
        values -= tl.load(blocks.zero_points + at).to(tl.float32)[:, :, None]
    if blocks.scales is not None:
        values *= tl.load(blocks.scales + at)[:, :, None]
    return tl.reshape(values, (N, K))


@triton.jit
def rescaled(
    total: tl.tensor, scaling: tl.tuple, row: tl.tensor, column: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """The sums as floats. Shifts and zero points are applied first, in integers, which is exact.

    With x + shift for the rows, and w - zero point for the weights, the sum of their products is
    sum(x w) + shift sum(w - zero point) - zero point sum(x).
    """
    if scaling.row_shifts is not None:
        sums = tl.load(scaling.column_sums + column, exists, 0)
        total += tl.load(scaling.row_shifts + row)[:, None] * sums[None, :]
    if scaling.row_sums is not None:
        zero_points = tl.load(scaling.zero_points + column, exists, 0).to(tl.int32)
        total -= tl.load(scaling.row_sums + row)[:, None] * zero_points[None, :]
    scale = 1.0
    if scaling.row_scales is not None:
        scale = tl.load(scaling.row_scales + row)[:, None]
    if scaling.column_scales is not None:
        scale = scale * tl.load(scaling.column_scales + column, exists, 0.0)[None, :]
    return total.to(tl.float32) * scale

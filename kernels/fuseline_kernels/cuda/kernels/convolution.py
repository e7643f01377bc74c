"""Convolution as an implicit GEMM: a tile's rows are gathered from the image, tap by tap."""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.functions import unary
from fuseline_kernels.cuda.kernels.gemm import (
    accumulate,
    grouped_tile,
    joined,
    load_rows,
    multiply,
    open_rows,
    own_steps,
    store_tile,
)


@triton.jit
def _gathered_product(
    x: tl.tuple,
    pixel: tl.tensor,
    weights: tl.tensor,
    first_filter: tl.tensor,
    steps: tl.tensor,
    splitting: tl.tuple,
    tile: tl.tuple,
) -> tl.tensor:
    """`x.NARROW` is the padded channels, if a step spans several taps, and otherwise 0."""
    line = pixel // x.axes[1].size
    top = line % x.axes[0].size * x.axes[0].stride - x.axes[0].pad
    left = pixel % x.axes[1].size * x.axes[1].stride - x.axes[1].pad
    picture = (line // x.axes[0].size).to(tl.int64)
    corner = x.data + ((picture * x.axes[0].source + top) * x.axes[1].source + left) * x.channels

    TAPS: tl.constexpr = x.axes[0].WINDOW * x.axes[1].WINDOW
    lane = tl.arange(0, tile.K)[None, :]
    total = tl.zeros((tile.M, tile.N), tl.float32)
    start, count = own_steps(steps, splitting)
    for taken in range(count):
        step = start + taken
        if x.NARROW > 0:
            tap = step * (tile.K // x.NARROW) + lane // x.NARROW
            channel = lane % x.NARROW
        elif TAPS == 1:
            tap = 0
            channel = step * tile.K + lane
        else:
            tap = step // (steps // TAPS)
            channel = (step - tap * (steps // TAPS)) * tile.K + lane
        down = tap // x.axes[1].WINDOW * x.axes[0].DILATION
        across = tap % x.axes[1].WINDOW * x.axes[1].DILATION
        # As unsigned numbers, the coordinates in the padding on either side are too large.
        inside = (top[:, None] + down).to(tl.uint32) < x.axes[0].source.to(tl.uint32)
        inside &= (left[:, None] + across).to(tl.uint32) < x.axes[1].source.to(tl.uint32)
        inside &= (channel < x.channels) & (tap < TAPS)
        shift = (down.to(tl.int64) * x.axes[1].source + across) * x.channels + channel
        a = tl.load(corner[:, None] + shift, inside, 0.0)
        b = load_rows(weights, first_filter, step * tile.K, None, tile.K)
        total = accumulate(total, a, b, tile)
    return total


@triton.jit
def convolution(
    x: tl.tuple,
    weights: tl.tuple,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    filters: tl.tensor,
    depth: tl.tensor,
    ACTIVATION: tl.constexpr,
    tile: tl.tuple,
    splitting: tl.tuple,
) -> None:
    """Tensors are channels last. `x` is a descriptor if its pixels are the product's rows."""
    row_tiles, column_tiles = tl.cdiv(pixels, tile.M), tl.cdiv(filters, tile.N)
    row_tile, column_tile = grouped_tile(tl.program_id(0), row_tiles, column_tiles)
    row = row_tile * tile.M + tl.arange(0, tile.M)
    pixel = tl.minimum(row, pixels - 1)
    first_filter = column_tile * tile.N
    packed = open_rows(weights, first_filter, tile.N)
    steps = tl.cdiv(depth, tile.K)
    if isinstance(x, tl.tensor_descriptor):
        start, count = own_steps(steps, splitting)
        total = multiply(x, row_tile * tile.M, packed, first_filter, start, count, None, tile)
    else:
        total = _gathered_product(x, pixel, packed, first_filter, steps, splitting, tile)

    total, complete = joined(total, splitting)
    if complete:
        column = first_filter + tl.arange(0, tile.N)
        total += tl.load(bias + column, column < filters, 0.0)[None, :]
        if residual is not None:
            at = (residual + pixel.to(tl.int64) * filters)[:, None] + column[None, :]
            total += tl.load(at, (column < filters)[None, :], 0.0).to(tl.float32)
        store_tile(out, unary(total, ACTIVATION), row, row < pixels, first_filter, filters)

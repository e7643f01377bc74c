"""Convolution as an implicit GEMM: a tile's rows are gathered from the image, tap by tap."""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.functions import unary
from fuseline_kernels.cuda.kernels.gemm import (
    accumulate,
    grouped_tile,
    load_rows,
    open_rows,
    store_tile,
)


@triton.jit
def convolution(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    axes: tl.tuple,
    pixels: tl.tensor,
    channels: tl.tensor,
    filters: tl.tensor,
    depth: tl.tensor,
    pitch: tl.tensor,
    NARROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    tile: tl.tuple,
) -> None:
    """Tensors are channels last. `NARROW` is the padded channels, if a step spans several taps."""
    row_tile, column_tile = grouped_tile(tl.cdiv(pixels, tile.M), tl.cdiv(filters, tile.N))
    row = row_tile * tile.M + tl.arange(0, tile.M)
    pixel = tl.minimum(row, pixels - 1)
    line = pixel // axes[1].size
    top = line % axes[0].size * axes[0].stride - axes[0].pad
    left = pixel % axes[1].size * axes[1].stride - axes[1].pad
    picture = (line // axes[0].size).to(tl.int64)
    corner = x + ((picture * axes[0].source + top) * axes[1].source + left) * channels

    first_filter = column_tile * tile.N
    packed = open_rows(weights, first_filter, filters, pitch, pitch, tile.N, tile.K, tile.TMA)
    TAPS: tl.constexpr = axes[0].WINDOW * axes[1].WINDOW
    steps = tl.cdiv(depth, tile.K)
    lane = tl.arange(0, tile.K)[None, :]
    total = tl.zeros((tile.M, tile.N), tl.float32)
    tl.assume(steps > 0)  # as in `multiply`
    for step in range(steps):
        if NARROW is not None:
            tap = step * (tile.K // NARROW) + lane // NARROW
            channel = lane % NARROW
        elif TAPS == 1:
            tap = 0
            channel = step * tile.K + lane
        else:
            tap = step // (steps // TAPS)
            channel = (step - tap * (steps // TAPS)) * tile.K + lane
        down = tap // axes[1].WINDOW * axes[0].DILATION
        across = tap % axes[1].WINDOW * axes[1].DILATION
        # As unsigned numbers, the coordinates in the padding on either side are too large.
        inside = (top[:, None] + down).to(tl.uint32) < axes[0].source.to(tl.uint32)
        inside &= (left[:, None] + across).to(tl.uint32) < axes[1].source.to(tl.uint32)
        inside &= (channel < channels) & (tap < TAPS)
        shift = (down.to(tl.int64) * axes[1].source + across) * channels + channel
        a = tl.load(corner[:, None] + shift, inside, 0.0)
        b = load_rows(packed, first_filter, step * tile.K, None, tile.K, tile.TMA)
        total = accumulate(total, a, b, tile)

    column = first_filter + tl.arange(0, tile.N)
    total += tl.load(bias + column, column < filters, 0.0)[None, :]
    if residual is not None:
        at = (residual + pixel.to(tl.int64) * filters)[:, None] + column[None, :]
        total += tl.load(at, (column < filters)[None, :], 0.0).to(tl.float32)
    store_tile(out, unary(total, ACTIVATION), row, row < pixels, column_tile, filters)

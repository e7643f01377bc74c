"""Sums, means and maxima over windows of images whose channels are last."""

import triton
import triton.language as tl


@triton.jit
def pool(
    x: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,  # of all output images
    channels: tl.tensor,
    channel_tiles: tl.tensor,
    taps: tl.tensor,  # of a window
    down: tl.tuple,
    across: tl.tuple,
    FUNCTION: tl.constexpr,
    COUNTS_PADDING: tl.constexpr,
    PIXELS: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    pixel = (tl.program_id(0) // channel_tiles * PIXELS + tl.arange(0, PIXELS))[:, None, None]
    channel = (tl.program_id(0) % channel_tiles * CHANNELS + tl.arange(0, CHANNELS))[None, None, :]
    wanted = (pixel < pixels) & (channel < channels)
    image = (pixel // across.windows // down.windows).to(tl.int64)
    top = pixel // across.windows % down.windows * down.stride - down.pad
    left = pixel % across.windows * across.stride - across.pad

    NEUTRAL: tl.constexpr = float("-inf") if FUNCTION == "max" else 0
    WIDE: tl.constexpr = tl.int64 if x.dtype.element_ty.is_int() else tl.float32
    totals = tl.full((PIXELS, TAPS, CHANNELS), NEUTRAL, WIDE)
    counts = tl.zeros((PIXELS, TAPS, 1), tl.float32)
    for first in range(0, taps, TAPS):
        tap = (first + tl.arange(0, TAPS))[None, :, None]
        row = top + tap // across.taps * down.dilation
        column = left + tap % across.taps * across.dilation
        inside = (row >= 0) & (row < down.size) & (column >= 0) & (column < across.size)
        inside = inside & (tap < taps)
        at = ((image * down.size + row) * across.size + column) * channels + channel
        values = tl.where(inside, tl.load(x + at, inside & wanted, 0).to(WIDE), NEUTRAL)
        if FUNCTION == "max":
            totals = tl.maximum(totals, values, propagate_nan=tl.PropagateNan.ALL)
        elif FUNCTION == "l2":
            totals += values * values
        else:
            totals += values
        counts += inside.to(tl.float32)

    if FUNCTION == "max":  # tl.max ignores NaN, which must propagate
        nans = tl.sum(tl.where(totals == totals, 0.0, totals), 1, keep_dims=True)
        result = tl.where(nans == 0, tl.max(totals, 1, keep_dims=True), nans)
    else:
        result = tl.sum(totals, 1, keep_dims=True)
    if FUNCTION == "mean":
        counted = taps if COUNTS_PADDING else tl.sum(counts, 1, keep_dims=True)
        result = result / tl.maximum(counted, 1)
    elif FUNCTION == "l2":
        result = tl.sqrt_rn(result)
    at_out = pixel.to(tl.int64) * channels + channel
    tl.store(out + at_out, result.to(out.dtype.element_ty), wanted)

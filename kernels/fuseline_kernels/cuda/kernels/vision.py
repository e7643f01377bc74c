"""Bilinear resizing, channel order and normalisation, in one pass over the output's pixels."""

import triton
import triton.language as tl


@triton.jit
def _neighbours(index: tl.tensor, axis: tl.tuple, COORDINATES: tl.constexpr) -> tl.tuple:
    """The source's indices on either side, and the second one's share."""
    at = index.to(tl.float32)
    source = tl.full(index.shape, axis.source, tl.float32)
    size = tl.full(index.shape, axis.size, tl.float32)
    scale = tl.div_rn(size, source) if axis.scale is None else tl.broadcast_to(axis.scale, at.shape)
    if COORDINATES == "align_corners":
        at = tl.div_rn(at * (source - 1), tl.maximum(size - 1, 1.0))
    elif COORDINATES == "asymmetric":
        at = tl.div_rn(at, scale)
    else:
        at = tl.div_rn(at + 0.5, scale) - 0.5
        if COORDINATES == "pytorch_half_pixel":
            at = tl.where(size == 1, 0.0, at)
    at = tl.minimum(tl.maximum(at, 0.0), source - 1)
    below = tl.minimum(at.to(tl.int32), axis.source - 1)
    above = tl.minimum(below + 1, axis.source - 1)
    return below.to(tl.int64), above.to(tl.int64), at - below.to(tl.float32)


@triton.jit
def _between(
    line: tl.tensor, neighbours: tl.tuple, stride: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    left, right, share = neighbours
    first = tl.load(line + left * stride, inside, 0).to(tl.float32)
    second = tl.load(line + right * stride, inside, 0).to(tl.float32)
    return first * (1 - share) + second * share


@triton.jit
def preprocess(
    image: tl.tensor,
    image_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    affine: tl.tensor,
    axes: tl.tuple,
    pixels: tl.tensor,
    channels: tl.tuple,
    COORDINATES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pixel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = pixel < pixels
    line = pixel // axes[1].size
    x, y = (pixel % axes[1].size).to(tl.int64), (line % axes[0].size).to(tl.int64)
    picture = (line // axes[0].size).to(tl.int64)
    image += picture * image_strides[0]
    out += picture * out_strides[0] + y * out_strides[2] + x * out_strides[3]
    if COORDINATES is not None:
        top, bottom, share = _neighbours(y, axes[0], COORDINATES)
        sides = _neighbours(x, axes[1], COORDINATES)
    for i in tl.static_range(len(channels)):
        plane = image + tl.full((), channels[i], tl.int64) * image_strides[1]
        if COORDINATES is None:
            at = plane + y * image_strides[2] + x * image_strides[3]
            value = tl.load(at, inside, 0).to(tl.float32)
        else:
            upper = _between(plane + top * image_strides[2], sides, image_strides[3], inside)
            lower = _between(plane + bottom * image_strides[2], sides, image_strides[3], inside)
            value = upper * (1 - share) + lower * share
        value = value * tl.load(affine + i) + tl.load(affine + len(channels) + i)
        tl.store(out, value.to(out.dtype.element_ty), inside)
        out += out_strides[1]

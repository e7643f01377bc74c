"""The shared cases, and those for what only the CUDA back end has."""

from dataclasses import replace

import numpy as np

from benchmarks.conformance import (
    cases,
    cuda_attention_cases,
    cuda_quantised_cases,
    movement_cases,
    paged_cases,
)
from benchmarks.conformance.cases import LOWEST, B, Case, M, N, floats, lengths, linear, rows
from fuseline_kernels.extents import floor_div
from fuseline_kernels.problems.attention import Hide
from fuseline_kernels.problems.convolution import Convolution
from fuseline_kernels.problems.linear import Rotation
from fuseline_kernels.tensors import View


def convolution(channels, filters, window, residual=False, **options):
    shape = Convolution(inputs=(), outputs=(), channels=0, filters=0, window=window, **options)
    reach = [(size - 1) * step + 1 for size, step in zip(window, shape.dilations, strict=True)]
    size = [
        floor_div(source + sum(shape.pads[axis::2]) - reach[axis], shape.strides[axis]) + 1
        for axis, source in enumerate((N, M))
    ]
    out = floats(B, filters, *size)
    return Convolution(
        inputs=(floats(B, channels, N, M), *[out] * residual),
        outputs=(out,),
        channels=channels,
        filters=filters,
        window=window,
        **options,
    )


def rotated_qkv(depth, heads, shared_heads, size, pairs, interleaved=False, **options):
    """Queries and keys are turned, and written with their heads ahead of their positions."""

    def rotation(slot, count):
        cos, sin = (View(table, (0, 2 * pairs, pairs, 1)) for table in (1, 2))
        out = View(slot, (count * N * size, size, N * size, 1))
        shape = {"heads": count, "head_size": size, "pairs": pairs, "interleaved": interleaved}
        return Rotation(batch=(B, N), cos=cos, sin=sin, out=out, **shape)

    counts = (heads, shared_heads)
    return replace(
        linear(depth, heads * size, shared_heads * size, shared_heads * size, **options),
        inputs=(floats(B, N, depth), floats(N, 2 * pairs), floats(N, 2 * pairs)),
        outputs=(*(floats(B, n, N, size) for n in counts), floats(B, N, shared_heads * size)),
        rows=B * N,
        rotations=tuple(map(rotation, (0, 1), counts)),
    )


def _convolutions():
    sizes = (*lengths((9, 13)), {"b": 0, "n": 9, "m": 9})
    yield (
        "stem",
        convolution(3, 21, (7, 7), strides=(2, 2), pads=(3,) * 4, activation="relu"),
        sizes,
    )
    yield "residual", convolution(70, 37, (3, 3), True, pads=(1,) * 4, activation="silu"), sizes
    yield "pointwise", convolution(128, 48, (1, 1), strides=(2, 2)), sizes
    yield "dense-pointwise", convolution(520, 40, (1, 1), True, activation="relu"), sizes
    uneven = {"strides": (1, 3), "dilations": (2, 1), "pads": (0, 2, 3, 1)}
    yield "uneven", convolution(19, 5, (2, 3), **uneven), sizes
    yield "grey", convolution(1, 8, (3, 3)), sizes


def _own():
    for name, problem, sizes in _convolutions():
        yield Case(f"convolution-{name}", problem, sizes)
    split = linear(1601, 40, 9, has_bias=True, activation="gelu")
    yield Case("linear-split", split, rows(1, 16, 45))
    yield Case("linear-split-gated", linear(1100, 21, 21, gated=True, activation="silu"), rows(3))
    yield Case("linear-aligned", linear(72, 136, 264, has_bias=True), rows(1, 150))
    # These fill wide tiles well enough for the persistent form.
    yield Case("linear-wide", linear(72, 232, 464, has_bias=True), rows(150))
    gated = linear(40, 232, 232, gated=True, has_bias=True, activation="silu")
    yield Case("linear-wide-gated", gated, rows(150))
    saved = linear(40, 232, activation="gelu", saves_preactivation=True)
    yield Case("linear-wide-saved", saved, rows(150))
    for name, problem in {
        "split": rotated_qkv(40, 3, 1, 64, 32),
        "split-partial": rotated_qkv(520, 3, 2, 22, 4, has_bias=True),
        "interleaved-partial": rotated_qkv(40, 4, 2, 40, 12, interleaved=True, has_bias=True),
    }.items():
        yield Case(f"linear-rotated-{name}", problem, ({"b": 1, "n": 0}, {"b": 2, "n": 37}))
    wide = cases.attention(128, Hide(None, M - N, LOWEST))
    yield Case("attention-head-128", wide, lengths((1, 37), (141, 141)))
    yield Case("norm-wide", cases.norm(4100, residual=(B, N), saves_sum=True), ({"b": 1, "n": 3},))
    stray = {2: lambda indices: np.where(indices % 7 == 0, -indices - 1, indices % 6)}
    yield Case("experts-stray", cases.experts(24, 40, 16, 4, 2), rows(21), stray)


_ALL = (
    *cases.CASES,
    *cuda_attention_cases.CASES,
    *cuda_quantised_cases.CASES,
    *movement_cases.CASES,
    *paged_cases.CASES,
    *_own(),
)
CASES = {case.name: case for case in _ALL}

# For the precision int8. The last is too deep for a block to hold a row.
_AT_INT8 = (
    Case("bias", linear(64, 40, 9, has_bias=True, activation="gelu"), rows(0, 1, 37)),
    Case("gated", linear(1152, 21, 21, gated=True, activation="silu"), rows(3)),
    Case("rotated", rotated_qkv(192, 3, 1, 16, 8), ({"b": 2, "n": 9},)),
    Case("deep", linear(4160, 8), rows(2)),
)
INT8_CASES = {f"linear-int8-{case.name}": case for case in _AT_INT8}

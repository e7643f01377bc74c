"""Cases for each way in which a card multiplies integer weights, and for attention's grids."""

from dataclasses import replace

import numpy as np

from benchmarks.conformance import cases
from benchmarks.conformance.cases import BOOL, B, Case, M, N, left_padded, lengths, linear, rows
from fuseline_kernels.problems.attention import Hide
from fuseline_kernels.problems.quantisation import Grid
from fuseline_kernels.problems.weight_formats import IntegerFormat
from fuseline_kernels.tensors import Tensor, View

GRID = Grid(float(np.float32(0.021)), -100, 155)  # a file's scales are fp32


def quantised(depth, *widths, bits=8, block=None, zero_points="none", **options):
    integers = IntegerFormat(bits, block or depth, zero_points)
    return linear(depth, *widths, integers=integers, **options)


def _products():
    dynamic, static = {"row_rounding": "by_tensor"}, {"row_rounding": GRID}
    gated = {"gated": True, "activation": "silu"}
    yield "dynamic", quantised(77, 40, 9, zero_points="integer", has_bias=True, **dynamic)
    yield "dynamic-deep", quantised(1100, 21, 21, **gated, **dynamic)
    yield "static", quantised(128, 48, activation="gelu", **static)
    yield "static-nibbles", quantised(71, 19, bits=4, zero_points="integer", **static)
    yield "static-blocks", quantised(72, 19, block=32, zero_points="integer", **static)
    yield "columns", quantised(70, 37, zero_points="integer", has_bias=True)
    yield "nibbles", quantised(96, 40, 24, bits=4, block=32)
    yield "nibbles-deep", quantised(601, 21, 21, bits=4, block=128, zero_points="integer", **gated)
    yield "bytes-by-block", quantised(192, 40, block=64, zero_points="integer", has_bias=True)
    yield "odd-blocks", quantised(50, 37, block=12, zero_points="float")


def _whole(x):
    """Sums of these are exact, so the kernel and the reference round the same numbers."""
    return np.rint(2 * x)


def _attention():
    grids = {"score_grid": Grid(1.7, -20, 30), "probability_grid": Grid(0.0033171, 0, 255)}
    hide, keep = Hide(View(3, (M, 0, 0, 0, 1)), M - N, -np.inf), (Tensor(BOOL, (B, M)),)
    padded = cases.attention(16, hide, extra=keep, groups=3, zeroes_nan=True, **grids)
    yield Case("grids", padded, lengths((1, 37), (9, 150)), {0: _whole, 1: _whole, 3: left_padded})
    scores = cases.attention(8, score_grid=grids["score_grid"])
    yield Case("score-grid", scores, lengths((9, 70)), {0: _whole, 1: _whole})


CASES = (
    *(Case(f"linear-card-{name}", problem, rows(0, 1, 37)) for name, problem in _products()),
    *(replace(case, name=f"attention-card-{case.name}") for case in _attention()),
)

"""Cases for the forms that only the CUDA attention, router and sort have."""

from dataclasses import replace

import numpy as np

from benchmarks.conformance import cases
from benchmarks.conformance.cases import BOOL, LOWEST, B, Case, M, N, floats, left_padded, lengths
from fuseline_kernels.problems.attention import Bias, Hide
from fuseline_kernels.tensors import Tensor, View

BY_KEY, SQUARE = View(3, (M, 0, 0, 0, 1)), View(3, (N * M, 0, 0, M, 1))
KEEP = (Tensor(BOOL, (B, M)),)
MILD = -1e4


def _first_is_all_padding(keep):
    return left_padded(keep) & np.array([[False], [True]])


def _long_pasts():
    """Few queries of grouped heads, whose keys are split among two and four blocks."""
    sizes = lengths((1, 1100), (7, 530))

    def decoder(fill, **options):
        return cases.attention(16, Hide(BY_KEY, M - N, fill), extra=KEEP, groups=3, **options)

    yield Case("left-padding", decoder(LOWEST), sizes, {3: left_padded})
    for name, problem in {
        "mean": decoder(LOWEST),
        "nan": decoder(-np.inf),
        "zeros": decoder(-np.inf, zeroes_nan=True),
    }.items():
        yield Case(f"no-key-{name}", problem, sizes[1:], {3: _first_is_all_padding})
    yield Case("mild", decoder(MILD), sizes[:1], {3: left_padded})
    yield Case("sharp", cases.attention(8, value_size=24), sizes[:1], {0: lambda q: 30 * q})
    dense = cases.attention(8, Bias(SQUARE), extra=(floats(B, N, M),), groups=3)
    yield Case("square-bias", dense, sizes[1:])


def _grouped():
    """Tiles of rows that start and end in the middle of a query's heads."""
    sizes = lengths((59, 59), (45, 150))
    yield Case("causal", cases.attention(16, Hide(None, M - N, -np.inf), groups=3), sizes)
    hide, keep = Hide(SQUARE, None, LOWEST), Tensor(BOOL, (B, N, M))
    yield Case("square-keep", cases.attention(8, hide, extra=(keep,), groups=7), sizes[:1])
    own_bias = Bias(View(3, (0, 3 * M, M, 0, 1)))
    yield Case("own-bias", cases.attention(8, own_bias, extra=(floats(6, M),), groups=3), sizes)


def _cases():
    yield from (replace(case, name=f"attention-grouped-{case.name}") for case in _grouped())
    yield Case("routing-deep", cases.routing(800, 8, 2, has_bias=True), cases.rows(1, 70))
    many = {2: lambda indices: indices % 41 - 2}
    yield Case("experts-many-pairs", cases.experts(8, 8, 8, 37, 8), cases.rows(75), many)


CASES = tuple(_cases())
# Only the configuration of the first bucket splits keys.
SPLIT_CASES = {case.name: case for case in _long_pasts()}

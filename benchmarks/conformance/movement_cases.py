"""Cases for the lookups, casts and pooling that only the CUDA back end has."""

from dataclasses import replace

import numpy as np

from benchmarks.conformance.cases import BOOL, I64, U8, B, Case, M, N, floats, lengths, norm
from fuseline_kernels.extents import floor_div
from fuseline_kernels.problems.elementwise import Elementwise, Lookup, Ramp, Step
from fuseline_kernels.problems.pooling import Pooling, Reduction, Scan
from fuseline_kernels.tensors import Tensor, View

F16, I32 = np.dtype(np.float16), np.dtype(np.int32)


def embedding(rows, width, positions):
    """A token's row plus its position's."""
    return Elementwise(
        inputs=(Tensor(I64, (B, N)), floats(rows, width), floats(positions, width)),
        outputs=(floats(B, N, width),),
        shape=(B, N, width),
        operands=(View(0, (N, 1, 0)), View(2, (0, width, 1))),
        steps=(Lookup(View(1, (0, 0, 1)), 0, width, rows), Step("add", (2, 1))),
        results=(3,),
    )


def appended(width):
    """N new rows behind M old ones, as in a key-value cache."""
    return Elementwise(
        inputs=(floats(B, M, width), floats(B, N, width)),
        outputs=(floats(B, M + N, width),),
        shape=(B, M + N, width),
        operands=(Ramp((0, 1, 0)), Ramp((0, 1, 0), -M), Ramp((0, 0, 0))),
        steps=(
            Lookup(View(0, (M * width, 0, 1)), 0, width, M),
            Lookup(View(1, (N * width, 0, 1)), 1, width, N),
            Step("less", (1, 2)),
            Step("where", (5, 3, 4)),
        ),
        results=(6,),
    )


def pooling(function, channels, window=None, stride=1, pad=0, dilation=1, **options):
    sides = (1, 1)
    if window:
        sides = (floor_div(n + 2 * pad - (window - 1) * dilation - 1, stride) + 1 for n in (N, M))
        options |= {"window": (window,) * 2, "strides": (stride,) * 2, "pads": (pad,) * 2}
    return Pooling(
        inputs=(floats(B, channels, N, M),),
        outputs=(floats(B, channels, *sides),),
        function=function,
        dilations=(dilation,) * 2,
        **options,
    )


def reduction(function, width, dtype=np.float32):
    """Over N tokens."""
    x, out = (Tensor(np.dtype(dtype), shape) for shape in ((B, N, width), (B, width)))
    return Reduction(inputs=(x,), outputs=(out,), function=function, outer=B, length=N, inner=width)


def scan():
    ids = (Tensor(I64, (B, N)),)
    return Scan(inputs=ids, outputs=ids)


def _integers():
    steps = [("mul", 0, 0), ("sub", 3, 1), ("int32", 4), ("less", 0, 1), ("where", 6, 3, 1)]
    steps += [("uint8", 0), ("bool", 0), ("float32", 0), ("float16", 2), ("int64", 2)]
    steps += [("int8", 0), ("float32", 13)]
    types = {4: I64, 5: I32, 6: BOOL, 7: I64, 8: U8, 9: BOOL, 10: np.dtype("f"), 11: F16, 12: I64}
    types |= {13: np.dtype(np.int8), 14: np.dtype("f")}
    return Elementwise(
        inputs=(Tensor(I64, (N, M)), floats(M, N)),
        outputs=tuple(Tensor(dtype, (N, M)) for dtype in types.values()),
        shape=(N, M),
        operands=(View(0, (M, 1)), Ramp((-3, 2), M), View(1, (1, N))),
        steps=tuple(Step(function, tuple(arguments)) for function, *arguments in steps),
        results=tuple(types),
    )


def _cases():
    tokens = lengths((0, 1), (1, 1), (37, 1))
    strays = {0: lambda ids: np.where(ids % 5 == 0, (ids - 128) << 40, ids % 60 - 5)}
    yield Case("embedding", embedding(50, 72, 40), tokens, strays)
    source = embedding(50, 72, 40)
    fused = replace(norm(72), inputs=source.inputs, outputs=source.outputs * 2, saves_sum=True)
    yield Case("embedding", replace(fused, source=source), tokens, strays)
    yield Case("appended", appended(24), lengths((5, 0), (1, 33), (19, 6)))
    large = {0: lambda x: (x - 100) * (x % 3) * 1_000_003}
    yield Case("integers", _integers(), lengths((1, 1), (35, 41)), large)

    images = (*lengths((9, 13)), {"b": 0, "n": 9, "m": 9})
    negative = {0: lambda x: np.where(x > 2.8, np.nan, x - 3)}
    yield Case("max", pooling("max", 70, 3, stride=2, pad=1), images, negative)
    yield Case("dilated", pooling("max", 3, 2, dilation=3), images)
    yield Case("mean", pooling("mean", 8, 5, stride=3, pad=2), images)
    yield Case("mean-padded", pooling("mean", 8, 3, pad=1, counts_padding=True), images)
    yield Case("global", pooling("mean", 100), images)

    tokens = lengths((1, 1), (141, 1))
    yield from (Case(name, reduction(name, 70), tokens) for name in ("sum", "mean", "max"))
    yield Case("l2", reduction("l2", 1), lengths((1100, 1)))
    yield Case("count", reduction("sum", 1, np.int32), tokens)
    yield Case("positions", scan(), lengths((1, 1), (1100, 1)))


CASES = [replace(c, name=f"{type(c.problem).__name__.lower()}-{c.name}") for c in _cases()]

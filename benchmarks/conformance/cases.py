"""Problems for every back end to be tested on, at sizes that are no multiple of a tile."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np

from fuseline_kernels.extents import evaluate, product, symbol
from fuseline_kernels.problems.attention import Attention, Bias, Hide, Sequences
from fuseline_kernels.problems.elementwise import Elementwise, Step
from fuseline_kernels.problems.experts import Experts, Routing
from fuseline_kernels.problems.functions import Activation
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.norm import Norm
from fuseline_kernels.problems.problem import Problem
from fuseline_kernels.problems.rotary import Rotary
from fuseline_kernels.problems.vision import Coordinates, Preprocess
from fuseline_kernels.problems.weight_formats import STORED_TYPES
from fuseline_kernels.tensors import Tensor, View

F32, BOOL, U8, I64 = map(np.dtype, (np.float32, np.bool_, np.uint8, np.int64))
LOWEST = float(np.finfo(np.float32).min)
B, N, M = symbol("b"), symbol("n"), symbol("m")


@dataclass(frozen=True)
class Case:
    name: str
    problem: Problem
    sizes: tuple[dict[str, int], ...]
    # For some input slots, a function from the random array to the one to use.
    shaped: dict[int, Callable] = field(default_factory=dict)

    def __str__(self):
        return self.name

    def weights(self):
        random = np.random.default_rng(1)
        stored = STORED_TYPES[getattr(self.problem, "weight_format", "fp32")]
        weights = {}
        for name, shape in self.problem.weight_shapes().items():
            values = random.standard_normal(shape) / np.sqrt(fan_in(shape))
            weights[name] = values.astype(stored if len(shape) > 1 else F32).astype(F32)
        if getattr(self.problem, "integers", None):
            weights |= integer_weights(self.problem, random)
        return weights

    def inputs(self, sizes):
        random, arrays = np.random.default_rng(2), []
        for slot, tensor in enumerate(self.problem.inputs):
            shape = [evaluate(extent, sizes) for extent in tensor.shape]
            if tensor.dtype == BOOL:
                array = random.random(shape) < 0.7
            elif tensor.dtype.kind in "iu":
                array = random.integers(0, 256, shape)
            else:
                array = random.standard_normal(shape)
            arrays.append(
                np.array(self.shaped.get(slot, np.asarray)(array), tensor.dtype, order="C")
            )
        return arrays


def integer_weights(problem, random):
    """Integers from the whole range of their type, with the scales and zero points beside them."""
    half, weights = 2 ** (problem.integers.bits - 1), {}
    for name, shape in problem.weight_shapes().items():
        if name.startswith("weight"):
            weights[name] = random.integers(-half, half, shape, np.int8)
        elif name.startswith("scale"):
            scales = random.uniform(1, 3, shape) / (half * np.sqrt(problem.depth))
            weights[name] = scales.astype(F32)
        elif name.startswith("zero_point"):
            points = random.uniform(-half, half - 1, shape).astype(F32)
            weights[name] = points if problem.integers.zero_points == "float" else np.rint(points)
    return weights


def fan_in(shape):
    return max(1, product(shape[1:]) if len(shape) == 4 else shape[-2]) if len(shape) > 1 else 1


def floats(*shape):
    return Tensor(F32, shape)


def dense(shape):
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def rows(*counts):
    return tuple({"n": count} for count in counts)


def linear(depth, *widths, **options):
    shown = widths[:1] if options.get("gated") else widths
    shown *= 2 if options.get("saves_preactivation") else 1
    operand = {"inputs": (floats(N, depth),), "x": View(0, (depth, 1))}
    outputs = tuple(floats(N, width) for width in shown)
    return Linear(outputs=outputs, rows=N, depth=depth, widths=widths, **operand | options)


def linear_cases():
    yield Case("plain", linear(37, 53), rows(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 131))
    yield Case("single", linear(1, 1, has_bias=True), rows(1, 19))
    yield Case("deep", linear(777, 112, has_bias=True), rows(1, 277))
    yield Case("several", linear(40, 96, 17, 32, has_bias=True), rows(1, 35))
    for name in get_args(Activation):
        yield Case(
            name, linear(23, 70, has_bias=True, activation=name), rows(13), {0: lambda x: 3 * x}
        )
        yield Case(f"gated-{name}", linear(19, 67, 67, gated=True, activation=name), rows(1, 21))
    yield Case(
        "gated-bias", linear(300, 96, 96, gated=True, has_bias=True, activation="silu"), rows(9)
    )
    yield Case("saved", linear(29, 50, activation="gelu", saves_preactivation=True), rows(11))
    first_tokens = {"inputs": (floats(N, M, 24),), "x": View(0, (M * 24, 1), 24)}
    yield Case("strided", linear(24, 20, **first_tokens), ({"n": 5, "m": 3},))


def norm(width, *, centred=True, residual=None, saves_sum=False, **options):
    x = floats(B, N, width)
    return Norm(
        inputs=(x, floats(*residual, width)) if residual else (x,),
        outputs=(x, x) if saves_sum else (x,),
        rows=B * N,
        width=width,
        centred=centred,
        epsilon=1e-12,
        residual_rows=product(residual) if residual else None,
        saves_sum=saves_sum,
        **options,
    )


def norm_cases():
    sizes = ({"b": 2, "n": 0}, {"b": 1, "n": 1}, {"b": 3, "n": 23})
    yield Case("layer", norm(387, has_bias=True), sizes)
    yield Case("rms", norm(70, centred=False), sizes)
    yield Case("single", norm(1, has_bias=True), sizes)
    yield Case("residual", norm(48, residual=(B, N), has_bias=True), sizes)
    yield Case("saved", norm(37, centred=False, residual=(B, N), saves_sum=True), sizes)
    yield Case("positions", norm(21, residual=(N,), saves_sum=True), sizes)
    offset = {0: lambda x: x / 100, 1: lambda x: x / 100 + 1000}
    yield Case("large-mean", norm(385, residual=(B, N)), sizes[2:], offset)


def attention(size, *masks, value_size=None, extra=(), groups=1, **options):
    """Two key heads, `groups` query heads for each, and tensors of (batch, length, heads, size)."""
    value_size = value_size or size

    def heads(slot, length, count, width):
        return View(
            slot,
            (length * 2 * count * width, count * width, width * (count > 1), 2 * count * width, 1),
        )

    return Attention(
        inputs=(
            floats(B, N, 2 * groups * size),
            floats(B, M, 2 * size),
            floats(B, M, 2 * value_size),
            *extra,
        ),
        outputs=(floats(B, N, 2 * groups * value_size),),
        batch=(B, 2, groups),
        queries=N,
        keys=M,
        head_size=size,
        value_size=value_size,
        q=heads(0, N, groups, size),
        k=heads(1, M, 1, size),
        v=heads(2, M, 1, value_size),
        out=heads(0, N, groups, value_size),
        scale=size**-0.5,
        masks=masks,
        **options,
    )


def lengths(*pairs):
    return tuple({"b": 2, "n": queries, "m": keys} for queries, keys in pairs)


def left_padded(mask):
    """The first sequence loses three keys; the second, all but its last third."""
    keys = mask.shape[-1]
    return np.arange(keys) >= np.array([[3], [keys - keys // 3]])


def attention_cases():
    small, long = lengths((1, 37), (21, 21)), lengths((1, 301), (7, 150), (150, 150))
    yield Case("plain", attention(32), lengths((0, 3), (3, 0), (9, 0), (1, 1), (2, 5), (53, 107)))
    for size, value_size in [(1, 1), (5, 19), (80, 80), (256, 256)]:
        yield Case(f"head-{size}", attention(size, value_size=value_size), small)
    yield Case("grouped", attention(16, groups=3), small)
    yield Case("sharp", attention(8), long[2:], {0: lambda q: 30 * q})

    padding, padding_view = (Tensor(BOOL, (B, M)),), View(3, (M, 0, 0, 0, 1))
    square_view = View(3, (N * M, 0, 0, M, 1))
    yield Case("causal", attention(16, Hide(None, M - N, -np.inf)), long + lengths((60, 9)))
    yield Case("soft-padding", attention(8, Hide(padding_view, None, -1e4), extra=padding), long)
    for fill, replaces, zeroes_nan in [
        (LOWEST, False, False),
        (LOWEST, True, False),
        (-1e9, True, False),
        (-np.inf, False, False),
        (-np.inf, True, True),
    ]:
        hide = Hide(padding_view, M - N, fill, replaces)
        problem = attention(8, hide, extra=padding, zeroes_nan=zeroes_nan)
        name = f"empty-rows{fill:.0e}" + "-replaced" * replaces + "-zeroed" * zeroes_nan
        yield Case(name, problem, long, {3: left_padded})
    twice = attention(8, Hide(None, M - N, LOWEST), Hide(padding_view, None, LOWEST), extra=padding)
    yield Case("hidden-twice", twice, long, {3: left_padded})
    revived = attention(
        8, Hide(None, M - N, LOWEST), Hide(padding_view, None, -1.0, True), extra=padding
    )
    yield Case("revived", revived, long)

    def additive(keep):
        return np.where(keep, 0, LOWEST)

    def band(mask):
        return np.triu(np.tril(np.ones(mask.shape), -2), -20)

    key_bias = attention(8, Bias(padding_view), extra=(floats(B, M),))
    yield Case("padding-bias", key_bias, long, {3: lambda x: additive(left_padded(x))})
    square_bias = attention(8, Bias(square_view), extra=(floats(B, N, M),))
    yield Case("band-bias", square_bias, long, {3: lambda x: additive(band(x))})
    square_keep = attention(8, Hide(square_view, None, -np.inf), extra=(Tensor(BOOL, (B, N, M)),))
    yield Case("band-keep", replace(square_keep, zeroes_nan=True), long, {3: band})
    yield Case("random-keep", square_keep, small)
    learned = attention(8, Bias(View(3, (0, N * M, 0, 1, N))), extra=(floats(2, M, N),))
    yield Case("transposed-bias", learned, small)
    by_query = attention(
        8, Hide(View(3, (N, 0, 0, 1, 0)), None, LOWEST), extra=(Tensor(BOOL, (B, N)),)
    )
    yield Case("hidden-queries", by_query, small)
    yield packed_sequences()


def packed_sequences():
    """One row of five sequences, of which one is empty and one has no visible key."""
    starts = np.array([0, 3, 3, 74, 75, 131])
    hide = Hide(View(3, (0, 0, 0, 0, 1)), 0, LOWEST)
    extra = (Tensor(BOOL, (M,)), Tensor(I64, (6,)), floats(symbol("longest")))
    problem = attention(
        8, hide, extra=extra, groups=2, sequences=Sequences(4, 5, symbol("longest"))
    )
    shaped = {3: lambda keep: keep & (np.arange(131) > 5), 4: lambda _: starts}
    return Case("packed", problem, ({"b": 1, "n": 131, "m": 131, "longest": 80},), shaped)


def rotary(size, pairs, interleaved, halves):
    """`halves` says whether the table has entries of its own for the second of each pair."""
    width = 2 * pairs if halves else pairs
    step = (1, 2) if interleaved and halves else (pairs * halves, 1)
    return Rotary(
        inputs=(floats(B, N, 3, size), floats(N, width), floats(N, width)),
        outputs=(floats(B, 3, N, size),),
        batch=(B, N, 3),
        head_size=size,
        pairs=pairs,
        interleaved=interleaved,
        x=View(0, dense((B, N, 3, size))),
        cos=View(1, (0, width, 0, *step)),
        sin=View(2, (0, width, 0, *step)),
        out=View(0, (3 * N * size, size, N * size, 1)),
    )


def rotary_cases():
    sizes = ({"b": 1, "n": 0}, {"b": 1, "n": 1}, {"b": 2, "n": 37})
    for interleaved in (False, True):
        name = "interleaved" if interleaved else "split"
        yield Case(name, rotary(64, 32, interleaved, halves=True), sizes)
        yield Case(f"{name}-partial", rotary(47, 19, interleaved, halves=False), sizes)


def routing(depth, count, chosen, **options):
    outputs = (floats(N, chosen), Tensor(I64, (N, chosen)))
    shape = {"depth": depth, "experts": count, "chosen": chosen}
    return Routing(inputs=(floats(N, depth),), outputs=outputs, rows=N, **shape, **options)


def experts(depth, hidden, width, count, chosen, activation="silu"):
    return Experts(
        inputs=(floats(N, depth), floats(N, chosen), Tensor(I64, (N, chosen))),
        outputs=(floats(N, width),),
        rows=N,
        depth=depth,
        hidden=hidden,
        width=width,
        experts=count,
        chosen=chosen,
        activation=activation,
    )


def routing_cases():
    yield Case("top-2", routing(33, 8, 2, renormalised=True), rows(0, 1, 45))
    yield Case("top-5", routing(20, 67, 5, has_bias=True), rows(19))
    yield Case("ties", routing(9, 5, 5), rows(3), {0: np.zeros_like})


def experts_cases():
    yield Case("spread", experts(33, 70, 21, 5, 2), rows(0, 1, 45), {2: lambda i: i % 5})
    yield Case("idle", experts(16, 48, 64, 6, 3, "gelu"), rows(150), {2: lambda i: i % 2 * 3 + 1})


def elementwise(shape, inputs, operands, steps, results=None):
    results = results or (len(operands) + len(steps) - 1,)
    return Elementwise(
        inputs=inputs,
        outputs=(floats(*shape),) * len(results),
        shape=shape,
        operands=operands,
        steps=tuple(Step(function, tuple(arguments)) for function, *arguments in steps),
        results=results,
    )


def elementwise_cases():
    shape, whole = (B, N, M), View(0, dense((B, N, M)))
    sizes = tuple(
        dict(zip("bnm", each, strict=True))
        for each in [(2, 0, 3), (1, 1, 1), (3, 50, 7), (2, 9, 601)]
    )
    broadcast = (
        (floats(*shape), floats(M), floats(B, N)),
        (whole, View(1, (0, 0, 1)), View(2, (N, 1, 0))),
    )
    yield Case("broadcast", elementwise(shape, *broadcast, [("mul", 0, 1), ("add", 3, 2)]), sizes)
    steps = [("sub", 1.5, 0), ("tanh", 3), ("max", 4, 1), ("mul", 5, 3), ("pow", 2, 2.0)]
    yield Case("several", elementwise(shape, *broadcast, steps, (6, 3, 7, 1, 6)), sizes)
    turned = (
        (floats(B, M, N), Tensor(BOOL, (N, M))),
        (View(0, (M * N, -1, N), N - 1), View(1, (0, M, 1))),
    )
    yield Case("strided", elementwise(shape, *turned, [("where", 1, 0, -2.0)]), sizes[1:])
    yield Case("scalar", elementwise((), (floats(),), (View(0, ()),), [("exp", 0)]), ({},))


def preprocess(size, coordinates, dtype=U8, scales=None, channels_last=False):
    """An NHWC image in BGR order."""
    planes = (B, *size, 3) if channels_last else (B, 3, *size)
    strides = dense(planes)
    return Preprocess(
        inputs=(Tensor(dtype, (B, N, M, 3)),),
        outputs=(floats(*planes),),
        batch=B,
        channels=(2, 1, 0),
        source_size=(N, M),
        size=size,
        image=View(0, (N * M * 3, 1, M * 3, 3)),
        out=View(0, tuple(strides[axis] for axis in (0, 3, 1, 2)) if channels_last else strides),
        coordinates=coordinates,
        scales=scales,
    )


def preprocess_cases():
    sizes = lengths((1, 1), (5, 9), (61, 47))
    for coordinates in get_args(Coordinates):
        yield Case(coordinates, preprocess((13, 19), coordinates), sizes)
        yield Case(f"{coordinates}-row", preprocess((1, 300), coordinates, F32), sizes)
    yield Case("scales", preprocess((2 * N, 3 * M), "half_pixel", scales=(2.0, 3.0)), sizes[:2])
    yield Case("unresized", preprocess((N, M), None), sizes + lengths((0, 4)))
    yield Case("channels-last", preprocess((7, 5), "asymmetric", channels_last=True), sizes)


CASES = [
    replace(case, name=f"{type(case.problem).__name__.lower()}-{case.name}")
    for group in (
        linear_cases,
        norm_cases,
        attention_cases,
        rotary_cases,
        routing_cases,
        experts_cases,
        elementwise_cases,
        preprocess_cases,
    )
    for case in group()
]

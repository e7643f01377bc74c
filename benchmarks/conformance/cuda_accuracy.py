"""Holds a CUDA program against its problem's reference, in whatever formats it declares."""

from dataclasses import replace
from itertools import cycle
from math import sqrt

import ml_dtypes
import numpy as np

from benchmarks.conformance import accuracy, harness
from fuseline_kernels.hadamard import BLOCK, rotated_columns, rotation
from fuseline_kernels.problems.attention import Attention
from fuseline_kernels.problems.experts import Experts
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.paged_attention import PagedAttention

# The type whose precision the operands of a product have. TF32's significand is fp16's.
OPERANDS = {"fp32": np.float32, "auto": np.float16, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
OPERANDS["int8"] = np.float32  # `_on_int8_grid` does that rounding


def everywhere(candidate, bucket=-1):
    """The candidate with one bucket's configuration in all of them, for small tests to reach."""
    return replace(candidate, configs=(candidate.configs[bucket],) * len(candidate.configs))


def _representable(array, precision):
    """Rounded so that products are exact, which leaves the kernel no room to hide in."""
    if array.dtype.kind != "f":
        return array
    with np.errstate(over="ignore"):
        rounded = array.astype(OPERANDS[precision]).astype(array.dtype)
    return np.where(np.isfinite(rounded), rounded, array)


def _on_int8_grid(columns):
    """Moved to where the precision int8 loses nothing of them. Their depth is in whole blocks."""
    rotated = rotated_columns(columns)
    scale = np.abs(rotated).max(0, initial=0) / 127
    blocks = (np.rint(rotated / scale) * scale).reshape(len(rotated) // BLOCK, BLOCK, len(scale))
    return (rotation() @ blocks).reshape(columns.shape)


def _widens_inexactly(problem):
    """Whether the weights that reach the tensor cores are other than whole numbers."""
    stored = problem.integers
    return stored and (stored.block < problem.depth or stored.zero_points == "float")


def _allowed(problem, inputs, weights, sizes, expected, outputs, precision):
    bounds = accuracy.roundings(problem, inputs, weights, sizes, expected)
    inners = [0]  # three kernels round an intermediate to the operands' type
    if isinstance(problem, Attention | PagedAttention):
        inners = [accuracy.largest(inputs[problem.v.slot])]
    elif isinstance(problem, Experts):
        magnitudes = [np.abs(each) for each in inputs], {k: np.abs(w) for k, w in weights.items()}
        inners = replace(problem, activation="identity").reference(*magnitudes, sizes)
    elif isinstance(problem, Linear) and _widens_inexactly(problem):
        epsilons = sqrt(problem.depth) + accuracy.FUNCTION_ULPS  # of the magnitudes, in `bounds`
        inners = [(1 + problem.gated) * bound / epsilons for bound in bounds]
    for bound, inner, wanted, tensor in zip(cycle(bounds), cycle(inners), cycle(expected), outputs):
        bound = (
            bound * accuracy.EPSILON + inner * float(ml_dtypes.finfo(OPERANDS[precision]).eps) / 2
        )
        if tensor.dtype.itemsize == 2:
            stored = ml_dtypes.finfo(tensor.dtype)
            bound = (
                bound + np.abs(wanted) * float(stored.eps) / 2 + float(stored.smallest_subnormal)
            )
        yield bound


def _bits(thing):
    """ORT's Python interface takes no bf16 arrays, so they travel as 16-bit integers."""
    if thing.dtype != ml_dtypes.bfloat16:
        return thing
    is_array = isinstance(thing, np.ndarray)
    return thing.view(np.uint16) if is_array else replace(thing, dtype=np.dtype(np.uint16))


def load_in_ort(program, packed, **options):
    groups = ("inputs", "weights", "outputs")
    plain = replace(program, **{name: tuple(map(_bits, getattr(program, name))) for name in groups})
    run = harness.load(plain, map(_bits, packed), threads=1, **options)

    def typed(*arrays):
        results = zip(run(*map(_bits, arrays)), program.outputs, strict=True)
        return [result.view(tensor.dtype) for result, tensor in results]

    return typed


def check(backend, case, precision, candidate=None, load=load_in_ort):
    """`load` takes a program and its packed weights, and returns the function that runs them."""
    problem = case.problem
    candidate = candidate or backend.candidates(problem, precision)[0]
    weights = {name: _representable(each, precision) for name, each in case.weights().items()}
    if precision == "int8":
        weights |= {name: _on_int8_grid(w) for name, w in weights.items() if "weight" in name}
    program = backend.build(problem, candidate)
    run = load(program, backend.pack(problem, candidate, weights))
    if isinstance(problem, Linear) and problem.row_rounding == "by_block":
        problem = replace(problem, row_rounding=None)  # it is permitted, and a card does without
    for sizes in case.sizes:
        inputs = [_representable(each, precision) for each in case.inputs(sizes)]
        if precision == "int8":
            rows = inputs[0].reshape(-1, problem.depth)
            inputs[0] = _on_int8_grid(rows.T).T.reshape(inputs[0].shape)
        fed = [
            np.array(
                each.transpose(0, 2, 3, 1) if tensor.channels_last else each,
                tensor.dtype,
                order="C",
            )
            for each, tensor in zip(inputs, program.inputs, strict=True)
        ]
        expected = problem.reference(inputs, weights, sizes)
        allowed = _allowed(problem, inputs, weights, sizes, expected, program.outputs, precision)
        # A program may write its first result once more, in another type.
        results = zip(zip(run(*fed), program.outputs, allowed, strict=True), cycle(expected))
        for slot, ((actual, tensor, bound), wanted) in enumerate(results):
            actual = actual.transpose(0, 3, 1, 2) if tensor.channels_last else actual
            label = f"{case}, output {slot}, {sizes}"
            accuracy.assert_within(actual.astype(wanted.dtype), wanted, bound, label)

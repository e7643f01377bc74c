"""Finds the kernel calls that can run on the real tokens alone, laid end to end.

Such a call solves its own problem for a batch of one row that holds all the real tokens. It takes
the place of the padded call before anything is decided, so that it is compiled, verified, tuned and
cached like any other.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from fuseline_kernels.extents import (
    Extent,
    Shape,
    Symbolic,
    exact_div,
    product,
    substitute,
    symbol,
    symbols,
)
from fuseline_kernels.problems.attention import Attention, Bias, Sequences
from fuseline_kernels.problems.elementwise import Elementwise
from fuseline_kernels.problems.experts import Experts, Routing
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.norm import Norm
from fuseline_kernels.problems.problem import Problem
from fuseline_kernels.problems.rotary import Rotary
from fuseline_kernels.tensors import Tensor, View
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.values import Value
from fuseline_planner.independence import strides
from fuseline_planner.independence.skipping import SkippedPadding
from fuseline_planner.independence.tracking import AxisTracker, NotIndependent
from fuseline_planner.partition.partitions import Call, Partition

REAL_TOKENS = symbol("?tokens")
T = TypeVar("T")


@dataclass(frozen=True)
class Form:
    """The strides of the batch and of the tokens in a tensor. A table of positions has no batch."""

    batch: Extent | None
    tokens: Extent


@dataclass(frozen=True)
class PackedCall:
    padded: Problem  # that it stands for; packed attention has one more input, the rows' starts
    inputs: tuple[Form | None, ...]  # None: the tensor is given as it is
    outputs: tuple[Form | None, ...]


@dataclass(frozen=True)
class Packing:
    mask: ir.Value
    batch: Extent
    tokens: Extent
    fixed_reads: frozenset[int]  # a row that hides one of these positions is computed whole
    outputs: Mapping[str, int]  # the model's, with their token axes
    activations: Collection[Value]  # the roots that may hold anything at hidden tokens
    partitions: tuple[Partition, ...] = ()  # all of the model's, with packed calls where possible
    calls: Mapping[Call, PackedCall] = field(default_factory=dict)  # those calls
    results: Mapping[ir.Value, Form] = field(default_factory=dict)  # of partitions that have one

    def packs(self, partition: Partition) -> bool:
        return any(call in self.calls for call in partition.calls)

    def edge(self, graph: SemanticGraph, partition: Partition) -> list[ir.Value]:
        """The inputs that may be made up to try a partition alone.

        An attention's mask is not among them: it must hide the tokens that are not packed.
        """
        attends = any(isinstance(call.problem, Attention) for call in partition.calls)
        return [
            value
            for value in partition.inputs
            if not attends or graph.values[value].root in self.activations
        ]

    def packed(self, part: T) -> T:
        """A problem, a tensor or an extent, for one row of all the real tokens."""
        sizes: dict[str, Extent] = {str(self.batch): 1, str(self.tokens): REAL_TOKENS}
        result: T = _substituted(part, sizes)
        return result


def packing(
    skipping: SkippedPadding, outputs: Mapping[str, int], partitions: Iterable[Partition]
) -> Packing:
    assert isinstance(skipping.mask.source, ir.Value)
    axes, reads = (skipping.rows.axis, skipping.axis), frozenset(skipping.fixed_reads)
    found = Packing(skipping.mask.source, *axes, reads, outputs, skipping.strides.keys())
    replaced = []
    calls: dict[Call, PackedCall] = {}
    results: dict[ir.Value, Form] = {}
    for part in partitions:
        forms = _result_forms(part, skipping)
        packed = {
            call: one for call in part.calls if forms and (one := _pack(call, skipping, found))
        }
        if packed:
            own = tuple(packed[call][0] if call in packed else call for call in part.calls)
            part = replace(part, calls=own)
            calls |= dict(packed.values())
            results |= forms
        replaced.append(part)
    return replace(found, partitions=tuple(replaced), calls=calls, results=results)


def _result_forms(partition: Partition, skipping: SkippedPadding) -> dict[ir.Value, Form]:
    """Nothing, unless each of its outputs has a place for each token of each row."""
    values, forms = skipping.graph.values, {}
    for output in partition.outputs if partition.calls else ():
        try:
            form = _form(skipping, values[output], values[output].tensor)
        except NotIndependent:
            return {}
        if form is None or form.batch is None:
            return {}
        forms[output] = form
    return forms


def _substituted(part: Any, sizes: Mapping[str, Extent]) -> Any:
    if isinstance(part, Symbolic):
        return substitute(part, sizes)
    if isinstance(part, tuple):
        return tuple(_substituted(item, sizes) for item in part)
    if is_dataclass(part) and not isinstance(part, type):
        return replace(
            part, **{f.name: _substituted(getattr(part, f.name), sizes) for f in fields(part)}
        )
    return part


def _pack(call: Call, skipping: SkippedPadding, packing: Packing) -> tuple[Call, PackedCall] | None:
    values, problem = skipping.graph.values, call.problem
    results = {values[value].root for value in call.outputs}
    if call.rewrites or not results <= skipping.strides.keys() or results & skipping.masked:
        return None
    given = [None if slot in call.derived else values[v] for slot, v in enumerate(call.inputs)]
    try:
        if any(values[call.inputs[slot]].root in skipping.strides for slot in call.derived):
            return None
        inputs = tuple(_form(skipping, *pair) for pair in zip(given, problem.inputs, strict=True))
        outputs = tuple(
            _form(skipping, values[value], tensor)
            for value, tensor in zip(call.outputs, problem.outputs, strict=True)
        )
        tensors = {
            "input": [*zip(inputs, problem.inputs, strict=True)],
            "output": [*zip(outputs, problem.outputs, strict=True)],
        }
        accesses = [
            (*tensors[space][slot], layout, inner)
            for space, slot, layout, inner in _accesses(problem)
        ]
        if not accesses or not _is_by_token(accesses, packing):
            return None
    except NotIndependent:
        return None
    packed = packing.packed(problem)
    if isinstance(packed, Attention):
        starts = Tensor(np.dtype(np.int64), (packing.batch + 1,))
        sequences = Sequences(len(packed.inputs), packing.batch, packing.tokens)
        packed = replace(packed, inputs=(*packed.inputs, starts), sequences=sequences)
    return replace(call, problem=packed), PackedCall(problem, inputs, outputs)


def _form(skipping: SkippedPadding, value: Value | None, tensor: Tensor) -> Form | None:
    batch, tokens = skipping.rows.axis, skipping.axis
    if not symbols(batch, tokens) & symbols(*tensor.shape):
        return None

    def stride_in(tracker: AxisTracker) -> Extent | None:
        if value and value.root in tracker.strides:
            return tracker.stride_in(value, None)
        likely = strides.likely_strides(tensor.shape, tracker.axis, outermost=tracker.outermost)
        return next(likely, None)

    at, batch_at = stride_in(skipping), stride_in(skipping.rows)
    rest = exact_div(product(tensor.shape), tokens * (1 if batch_at is None else batch))
    # A kernel learns the number of tokens from an axis that holds nothing else.
    if at is None or not isinstance(rest, int) or not {tokens, batch * tokens} & {*tensor.shape}:
        raise NotIndependent
    return Form(batch_at, at)


def _accesses(problem: Problem) -> Iterator[tuple[str, int, Layout, Extent]]:
    """How each tensor is indexed, and how many elements of it one step of the kernel takes."""

    def through(view: View, outer: Shape, *inner: Extent, space: str = "input") -> Any:
        layout = Layout.of((*outer, *inner), view.strides, view.offset)
        return space, view.slot, layout, product(inner)

    def dense(space: str, rows: Extent, first: int = 0, end: int | None = None) -> Iterator[Any]:
        tensors = problem.inputs if space == "input" else problem.outputs
        for slot, tensor in [*enumerate(tensors)][first:end]:
            if (width := exact_div(product(tensor.shape), rows)) is None:
                raise NotIndependent
            yield space, slot, Layout.dense((rows, width)), width

    match problem:
        case Linear():
            yield through(problem.x, (problem.rows,), problem.depth)
            turned = {turn.out.slot for turn in problem.rotations}
            yield from (each for each in dense("output", problem.rows) if each[1] not in turned)
            for turn in problem.rotations:
                yield from (through(t, turn.batch, 2, turn.pairs) for t in (turn.cos, turn.sin))
                yield through(turn.out, turn.batch, turn.heads, turn.head_size, space="output")
        case Norm(rows=rows, residual_rows=period, width=width, source=None):
            yield from (*dense("input", rows, end=1), *dense("output", rows))
            if period is not None:
                if (repeats := exact_div(rows, period)) is None:
                    raise NotIndependent
                yield through(View(1, (0, width, 1)), (repeats, period), width)
        case Routing() | Experts():
            yield from (*dense("input", problem.rows), *dense("output", problem.rows))
        case Elementwise() if problem.is_plain:
            views = (operand for operand in problem.operands if isinstance(operand, View))
            yield from (through(view, problem.shape) for view in views)
            yield from dense("output", product(problem.shape))
        case Rotary(batch=batch):
            yield through(problem.x, batch, problem.head_size)
            yield from (
                through(view, batch, 2, problem.pairs) for view in (problem.cos, problem.sin)
            )
            yield through(problem.out, batch, problem.head_size, space="output")
        case Attention(batch=batch) if problem.queries == problem.keys:
            outer = (*batch, problem.keys)
            yield from (through(view, outer, problem.head_size) for view in (problem.q, problem.k))
            yield through(problem.v, outer, problem.value_size)
            yield through(problem.out, outer, problem.value_size, space="output")
            for mask in problem.masks:
                if view := mask.values if isinstance(mask, Bias) else mask.keep:
                    *strides, by_query, by_key = view.strides
                    if by_query != 0:
                        raise NotIndependent
                    yield through(replace(view, strides=(*strides, by_key)), outer)


def _is_by_token(
    accesses: list[tuple[Form | None, Tensor, Layout, Extent]], packing: Packing
) -> bool:
    """Whether each step of the kernel stays with one token of one row, in all of its tensors."""
    for axis, name in ((packing.batch, "batch"), (packing.tokens, "tokens")):
        steps, unmoved = set(), []
        for form, tensor, layout, inner in accesses:
            if (at := getattr(form, name, None)) is None:
                unmoved.append((layout, inner))
            else:
                stride = strides.carried(layout, axis, at, product(tensor.shape))
                steps.add(None if stride is None else exact_div(stride, inner))
        if len(steps) != 1 or (step := steps.pop()) is None:
            return False
        for layout, inner in unmoved:
            found = strides.split(layout, axis, step * inner)
            if found is None or found[0] != 0 or symbols(axis) & strides.mentions(found[1]):
                return False
    return True

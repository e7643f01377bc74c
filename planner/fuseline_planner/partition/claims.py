"""What a matcher works with: the graph, less what other engines have claimed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import onnx_ir as ir

from fuseline_kernels.extents import Extent, symbols
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.values import FLOATS, Operation, Value, made_by
from fuseline_planner.partition.partitions import Call

T = TypeVar("T")


class Declined(Exception):
    """A pattern nearly matched. The partitioner reports it as a near miss."""

    def __init__(self, operation: Operation, reason: str) -> None:
        super().__init__(reason)
        self.operation = operation


def require(found: T | None, operation: Operation, reason: str) -> T:
    if found is None or found is False:
        raise Declined(operation, reason)
    return found


def fixed(extent: Extent, operation: Operation, what: str) -> int:
    reason = f"{what} is {extent}, and a kernel needs it fixed"
    return require(extent if isinstance(extent, int) else None, operation, reason)


@dataclass(frozen=True, eq=False)
class Match:
    operations: Sequence[Operation]
    results: Sequence[Value]  # the roots that the pattern is there to compute
    calls: Sequence[Call] = ()
    kept: Sequence[Operation] = ()  # those of `operations` that ORT runs between the calls
    shared: Sequence[Operation] = ()  # mask operations that it replaces, as other matches may too
    inherited_on: frozenset[str] = frozenset()
    unsupported: str | None = None
    defect: str | None = None


def _converts_half(operation: Operation) -> bool:
    """CPU kernels read and write fp32 alone, so such a Cast is left to ONNX Runtime."""
    ends = (*operation.inputs, *operation.outputs) if operation.kind == "cast" else ()
    return any(value.dtype in FLOATS and value.dtype.itemsize == 2 for value in ends)


@dataclass
class Claims:
    graph: SemanticGraph
    target: Literal["cpu", "cuda"] = "cpu"  # a CPU has no convolution or half-precision kernels
    owners: dict[Operation, Match] = field(default_factory=dict)
    shared: set[Operation] = field(default_factory=set)
    written: set[ir.Value] = field(default_factory=set)  # of all calls so far, and of fused nodes
    read: set[Value] = field(default_factory=set)  # the roots that those calls take as inputs

    def is_free(self, operation: Operation) -> bool:
        taken = operation in self.owners or operation in self.shared
        return not taken and not (self.target == "cpu" and _converts_half(operation))

    def made_by(self, value: Value, *kinds: str) -> Operation | None:
        """The unclaimed operation whose whole result `value` is."""
        operation = made_by(value, *kinds)
        return operation if operation and self.is_free(operation) else None

    def feeding(self, value: Value, *kinds: str) -> Operation | None:
        """As `made_by`, where nothing else reads that result."""
        return self.made_by(value, *kinds) if len(self.graph.uses(value)) == 1 else None

    def readers(self, result: Value, *kinds: str) -> Iterator[tuple[Operation, Value]]:
        """The unclaimed operations that read all of a result in order, and how each sees it."""
        for operation, view in self.graph.uses(result):
            if operation and operation.kind in kinds and self.is_free(operation) and view.whole:
                yield operation, view

    def following(self, result: Value, *kinds: str) -> tuple[Operation, Value] | None:
        """The one of `readers`, where nothing else reads that result."""
        return next(self.readers(result, *kinds), None) if self.graph.sole_use(result) else None

    def sizes_itself(self, operation: Operation) -> bool:
        """Whether a size of its result is known only once its node has run."""
        names = symbols(*operation.result.shape)
        return any(self.graph.symbols[name][0].producer() in operation.nodes for name in names)

    def in_memory(self, value: Value) -> list[Value]:
        """The views that lead to `value`, less those behind a tensor that a kernel writes."""
        line = value.lineage()
        start = max((i for i, view in enumerate(line) if view.source in self.written), default=0)
        return line[start:]

    def placements(self, value: Value) -> Iterator[tuple[Value, Layout]]:
        """The tensors that a kernel could read `value` from, with its layout in each.

        The farthest comes first, because ORT has to make each nearer one.
        """
        for tensor in self.in_memory(value):
            if tensor.source is not None and (layout := value.layout_over(tensor)):
                yield tensor, layout

    def landings(self, result: Value) -> Iterator[tuple[ir.Value, Value, Layout]]:
        """The tensors that a kernel could write a result as, and where its elements land.

        They are the permutations that all of its readers share, the last one first.
        """
        lines = [use.value.lineage() for use in self.graph.uses(result)]
        shared = [views[0] for views in zip(*lines, strict=False) if len(set(views)) == 1]
        for tensor in reversed(shared):
            inverse = tensor.layout.inverse() if tensor.size == result.size else None
            layout = inverse and inverse.reshaped(result.shape)
            if layout and isinstance(tensor.source, ir.Value):
                yield tensor.source, tensor, layout


@dataclass(frozen=True)
class Engine:
    anchors: frozenset[str]  # the kinds of operation at which a match may start
    match: Callable[[Claims, Operation], Match | None]
    backwards: bool = False  # its anchors are tried from the outputs towards the inputs

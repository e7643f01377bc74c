"""What recognition finds: partitions, the kernel calls that would replace them, and near misses."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_planner.graph.values import Derived


@dataclass(frozen=True, eq=False)
class Call:
    """One kernel's work, with the model's values for its problem's inputs and outputs."""

    problem: Problem
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]
    weights: Callable[[], Weights] = dict  # read on demand: a model may not fit in memory twice
    weight_key: Hashable = None  # if given, equal for calls with the same weights
    # By slot: what the kernel gets in place of an input, such as its transpose.
    derived: Mapping[int, Derived] = field(default_factory=dict)
    # Outputs of the replaced node that the kernel does not write, and how else to make them.
    rewrites: Mapping[ir.Value, Derived] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Partition:
    """Source nodes that one engine claims. It is the same whatever the options are."""

    id: int  # its place in the canonical order
    engine: str
    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]  # all that it reads, except constants and position ranges
    outputs: tuple[ir.Value, ...]
    calls: tuple[Call, ...] = ()
    saved: tuple[ir.Value, ...] = ()  # intermediates among the outputs
    recomputed: tuple[ir.Value, ...] = ()  # intermediates needed outside, that no kernel writes
    inherited_on: frozenset[str] = frozenset()  # kinds of back end where ORT's kernel will do
    unsupported: str | None = None  # why there are no calls
    defect: str | None = None  # an exception in our own code, which kept its node from fusing
    note: str | None = None  # why a portable partition is left to ORT, where that is not plain


@dataclass(frozen=True)
class NearMiss:
    engine: str
    node: str
    message: str


@dataclass(frozen=True)
class Partitioning:
    partitions: tuple[Partition, ...]  # producers before consumers
    near_misses: tuple[NearMiss, ...]

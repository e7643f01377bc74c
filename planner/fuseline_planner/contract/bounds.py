"""The sizes and indices that a model can take, as a build writes them to bounds.json.

The file is private to one release: a build and the workers that serve it share the same planner.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from pydantic import Field

from fuseline_kernels.extents import Extent, Guard, Shape
from fuseline_kernels.tensors import Array
from fuseline_planner.contract.record import Record

_FILE = "bounds.json"


class InputAxis(NamedTuple):
    input: str
    axis: int


class SizeRange(Record):
    """The sizes from `least` to `most` that leave one of `remainders` when divided by `period`."""

    least: int = 1
    most: int | None = None
    period: int = 1
    remainders: tuple[int, ...] = (0,)

    def holds(self, size: int) -> bool:
        within = self.least <= size <= (self.most or size)
        return within and size % self.period in self.remainders


class SizeRules(Record):
    ranges: Mapping[str, SizeRange] = Field(default_factory=dict)  # by symbol
    others: tuple[Guard, ...] = ()  # guards that can't be expressed as a range along one axis


class ReadInput(Record):
    kind: Literal["input"] = "input"
    name: str


class Elements(Record):
    kind: Literal["elements"] = "elements"
    elements: tuple[Extent, ...]
    shape: Shape


class Strided(Record):
    """A view of an earlier step's result. Without one, each element is its own address."""

    kind: Literal["strided"] = "strided"
    operand: int | None
    factors: tuple[tuple[Extent, Extent], ...]  # extent and stride, outermost first
    offset: Extent
    shape: Shape


class Apply(Record):
    kind: Literal["apply"] = "apply"
    function: str  # a key of `bounds.indices.FUNCTIONS`
    operands: tuple[int, ...]
    dtype: str
    axis: int = 0


IndexStep: TypeAlias = ReadInput | Elements | Strided | Apply


class IndexBound(Record):
    """A table that is read at indices which follow from a request's elements."""

    rows: Extent  # a table may be the request's own, as hidden states are
    steps: tuple[IndexStep, ...]  # each reads earlier ones; the last gives the indices
    inputs: tuple[str, ...]
    counts: bool  # the indices count tokens, so it is the length that can be at fault


class LengthBound(Record):
    """A table that is read at positions which follow from a request's sizes."""

    rows: int
    needed: Extent
    inputs: tuple[str, ...]
    clamps: bool  # a Slice reads it, so a read past the end gives too few rows, not an error


class Bounds(Record):
    axis_names: Mapping[str, tuple[str | None, ...]] = Field(default_factory=dict)  # by input
    symbols: Mapping[str, InputAxis] = Field(default_factory=dict)  # what gives each its size
    required: SizeRules = SizeRules()  # the source model fails without these
    assumed: SizeRules = SizeRules()  # the plan needs these too, and the source model may not
    indices: tuple[IndexBound, ...] = ()
    lengths: tuple[LengthBound, ...] = ()
    branches: Branches | None = None  # if given, it takes the place of all the above

    @staticmethod
    def either(flag: str, *, if_true: Bounds, if_false: Bounds) -> Bounds:
        """The bounds of a model whose boolean input chooses between two branches."""
        return Bounds(branches=Branches(flag=flag, if_true=if_true, if_false=if_false))

    def for_request(self, inputs: Mapping[str, Array]) -> Bounds:
        if self.branches is None:
            return self
        flag = inputs.get(self.branches.flag)
        if flag is None or flag.size != 1:
            return Bounds()
        chosen = self.branches.if_true if flag.item() else self.branches.if_false
        return chosen.for_request(inputs)

    def sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        """The size of each symbol, except where its input is missing or has the wrong rank."""
        return {
            name: shapes[source][axis]
            for name, (source, axis) in self.symbols.items()
            if len(shapes.get(source, ())) == len(self.axis_names[source])
        }

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(self.model_dump_json(), "utf-8")

    @staticmethod
    def read(folder: Path) -> Bounds:
        return Bounds.model_validate_json((folder / _FILE).read_bytes())


class Branches(Record):
    flag: str
    if_true: Bounds
    if_false: Bounds

"""Multiplications and additions by a constant for each channel, folded into a scale and a shift."""

from dataclasses import dataclass, replace

import numpy as np

from fuseline_kernels.extents import Extent
from fuseline_kernels.tensors import Array
from fuseline_planner.graph.values import Operation, Value, along

KINDS = ("add", "sub", "mul", "div")


@dataclass(frozen=True)
class Affine:
    channels: int
    steps: tuple[tuple[str, Value], ...] = ()  # "rsub" is the constant minus the value
    earlier: "tuple[Affine, tuple[int, ...]] | None" = None  # and the channels picked after it

    def all_steps(self) -> tuple[tuple[str, Value], ...]:
        return (*(self.earlier[0].all_steps() if self.earlier else ()), *self.steps)

    def then(
        self, operation: Operation, ours: Value, outer: Extent, inner: Extent
    ) -> "Affine | None":
        """With one more step, if its other operand is such a constant over (outer, c, inner)."""
        first = ours is operation.inputs[0]
        vector = along(operation.inputs[first], outer, self.channels, inner)
        if vector is None or (operation.kind == "div" and not first):
            return None
        kind = "rsub" if operation.kind == "sub" and not first else operation.kind
        return replace(self, steps=(*self.steps, (kind, vector)))

    @property
    def shifts(self) -> bool:
        return any(kind not in ("mul", "div") for kind, _ in self.steps)

    def applied_to(self, scale: Array | float = 1, shift: Array | float = 0) -> tuple[Array, Array]:
        """The scale and the shift that these steps make of the given ones."""
        if self.earlier:
            before, order = self.earlier
            scale, shift = (part[list(order)] for part in before.applied_to(scale, shift))
        pair = np.stack([np.full(self.channels, start, float) for start in (scale, shift)])
        for kind, vector in self.steps:
            constant = vector.array().astype(float)
            if kind in ("mul", "div"):
                with np.errstate(all="ignore"):
                    pair = pair * constant if kind == "mul" else pair / constant
            else:
                pair = -pair if kind == "rsub" else pair
                pair[1] += -constant if kind == "sub" else constant
        return pair[0], pair[1]

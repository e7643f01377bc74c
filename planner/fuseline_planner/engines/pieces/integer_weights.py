"""The part of a quantised matrix that a product reads, in the form that kernels take."""

from dataclasses import dataclass

import numpy as np

from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.problems.weight_formats import IntegerFormat
from fuseline_planner.graph.layout import stride_of
from fuseline_planner.graph.quantised import Quantised
from fuseline_planner.graph.values import Value


@dataclass(frozen=True)
class IntegerWeight:
    stored: Quantised
    depth_axis: int  # of the stored matrix
    depth: int
    columns: range  # along its other axis

    @classmethod
    def of(cls, weight: Value) -> "IntegerWeight | None":
        """None unless the weight, of (depth, width), is whole columns of a quantised matrix."""
        root, start = weight.root, weight.layout.offset
        (depth, width), step = weight.shape, stride_of(weight.layout.axes[1])
        if root.quantised is None or not isinstance(step, int) or not isinstance(start, int):
            return None
        assert isinstance(depth, int) and isinstance(width, int)
        for axis, pitch in ((0, 1), (1, depth)):
            whole = weight.layout.axes[0] == root.layout.axes[axis]
            if whole and start % pitch == step % pitch == 0 and (step > 0 or width == 1):
                first, every = start // pitch, step // pitch or 1
                return cls(root.quantised, axis, depth, range(first, first + every * width, every))
        return None

    @property
    def format(self) -> IntegerFormat:
        block = min(self.stored.block[self.depth_axis], self.depth)
        return IntegerFormat(self.stored.bits, block, self.stored.zero_point_kind)

    def arrays(self, factor: float) -> Weights:
        stored, columns = self.stored, self.columns
        integers, scales, zero_points = (
            load().T if self.depth_axis else load()
            for load in (stored.integers, stored.scales, stored.zero_points)
        )
        blocks = np.array(columns) // stored.block[1 - self.depth_axis]
        return {
            "weight": integers[:, columns.start : columns.stop : columns.step],
            "scale": scales[:, blocks] * np.float32(factor),
            "zero_point": zero_points[:, blocks],
        }

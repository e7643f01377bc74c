"""Hands a kernel the axes over which it spreads its blocks, as few as the strides allow."""

from collections.abc import Sequence

from fuseline_kernels.cuda.calls import TritonArgument, count, offset
from fuseline_kernels.extents import Extent, Shape
from fuseline_kernels.tensors import View


class Axes:
    """The leading axes of some views, without those of length 1, and with neighbours merged."""

    def __init__(self, shape: Shape, views: Sequence[View]) -> None:
        self.shape: list[Extent] = []
        self._kept: list[int] = []  # the innermost of each run of merged axes
        for axis, size in enumerate(shape):
            if size == 1:
                continue
            if self._kept and all(
                view.strides[self._kept[-1]] == view.strides[axis] * size for view in views
            ):
                self._kept.pop()
                size = size * self.shape.pop()
            self._kept.append(axis)
            self.shape.append(size)

    @property
    def sizes(self) -> tuple[TritonArgument, ...]:
        return tuple(map(count, self.shape))

    def steps(self, view: View) -> Shape:
        return tuple(view.strides[axis] for axis in self._kept)

    def strides(self, view: View) -> tuple[TritonArgument, ...]:
        return tuple(map(offset, self.steps(view)))

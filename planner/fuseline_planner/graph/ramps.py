"""Integer tensors that rise in even steps, as indices and positions built from Range do.

A ramp is a layout whose addresses are the tensor's elements, so views apply to it unchanged.
"""

from typing import Any

import numpy as np

from fuseline_kernels.extents import Extent, never_negative
from fuseline_planner.graph.layout import Layout, align, merged
from fuseline_planner.graph.values import Value


def ramp_of(value: Value) -> Layout | None:
    root = value.root
    start = root.ramp or (_fitted(root) if value.dtype.kind == "i" else None)
    return start and value.layout_over(root, start)


def _fitted(root: Value) -> Layout | None:
    if root.is_known and root.size == 1:
        return Layout.of(root.shape, [0] * len(root.shape), root.array().reshape(-1).tolist()[0])
    if not root.is_inspectable:
        return None
    elements = root.array().astype(np.int64)
    differences = [np.diff(elements, axis=axis).reshape(-1) for axis in range(elements.ndim)]
    if any((steps != steps[:1]).any() for steps in differences):
        return None
    strides: list[Any] = [int(steps[0]) if steps.size else 0 for steps in differences]
    return Layout.of(root.shape, strides, int(elements.flat[0]))


def times(ramp: Layout, factor: Extent) -> Layout:
    axes = (merged((extent, stride * factor) for extent, stride in axis) for axis in ramp.axes)
    return Layout(tuple(axes), ramp.offset * factor)


def plus(a: Layout, b: Layout) -> Layout | None:
    axes = []
    for pair in zip(a.axes, b.axes, strict=True):
        if (aligned := align(pair)) is None:
            return None
        extents, (left, right) = aligned
        axes.append(merged(zip(extents, map(sum, zip(left, right, strict=True)), strict=True)))
    return Layout(tuple(axes), a.offset + b.offset)


def bounds(ramp: Layout) -> tuple[Extent, Extent] | None:
    """The least and the greatest element of a ramp that is not empty."""
    low = high = ramp.offset
    for extent, stride in ramp.flat:
        if never_negative(stride):
            high = high + (extent - 1) * stride
        elif never_negative(-stride):
            low = low + (extent - 1) * stride
        else:
            return None
    return low, high

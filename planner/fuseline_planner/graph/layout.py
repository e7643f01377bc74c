"""Where each element of a view lies in its storage root.

An axis is a list of (extent, stride) factors, outermost first. Factors that can merge are merged,
so two chains of views that select the same elements have equal layouts.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain
from typing import NamedTuple, TypeAlias, final

from fuseline_kernels.extents import Extent, Shape, exact_div, product


class Factor(NamedTuple):
    extent: Extent
    stride: Extent


Axis: TypeAlias = tuple[Factor, ...]


def merged(factors: Iterable[tuple[Extent, Extent]]) -> Axis:
    axis: list[Factor] = []
    for extent, stride in factors:
        if extent == 1:
            continue
        if axis and axis[-1].stride == stride * extent:
            extent = extent * axis.pop().extent
        axis.append(Factor(extent, stride))
    return tuple(axis)


def stride_of(axis: Axis) -> Extent | None:
    """The axis's one stride, which is 0 for an extent of 1; None if it has several."""
    return None if len(axis) > 1 else axis[0].stride if axis else 0


def _take(factors: list[Factor], extent: Extent) -> Axis | None:
    """Removes the innermost factors that make up `extent`, splitting one if need be."""
    taken: list[Factor] = []
    while extent != 1:
        if not factors:
            return None
        inner = factors.pop()
        if (rest := exact_div(extent, inner.extent)) is not None:
            taken.append(inner)
            extent = rest
        elif (outer := exact_div(inner.extent, extent)) is not None:
            taken.append(Factor(extent, inner.stride))
            factors.append(Factor(outer, inner.stride * extent))
            extent = 1
        else:
            return None
    return tuple(reversed(taken))


@final
@dataclass(frozen=True)
class Layout:
    axes: tuple[Axis, ...]
    offset: Extent = 0

    @staticmethod
    def of(shape: Shape, strides: Sequence[Extent], offset: Extent = 0) -> Layout:
        return Layout(tuple(merged([pair]) for pair in zip(shape, strides, strict=True)), offset)

    @staticmethod
    @lru_cache(maxsize=4096)
    def dense(shape: Shape) -> Layout:
        return Layout.of(shape, [product(shape[axis + 1 :]) for axis in range(len(shape))])

    @cached_property
    def shape(self) -> Shape:
        return tuple(product(factor.extent for factor in axis) for axis in self.axes)

    @cached_property
    def size(self) -> Extent:
        return product(self.shape)

    @cached_property
    def flat(self) -> Axis:
        """The elements in row-major order, which no Reshape changes."""
        return merged(chain.from_iterable(self.axes))

    def is_dense(self, size: Extent) -> bool:
        """Whether this is all of a root of `size` elements, in order."""
        return self.offset == 0 and self.flat == merged([(size, 1)])

    def reshaped(self, shape: Shape) -> Layout | None:
        if shape == self.shape:
            return self
        if self.size == 0:
            return Layout.dense(shape) if product(shape) == 0 else None
        factors, axes = list(self.flat), []
        for extent in reversed(shape):
            if (axis := _take(factors, extent)) is None:
                return None
            axes.append(axis)
        return None if factors else Layout(tuple(reversed(axes)), self.offset)

    def transposed(self, order: Sequence[int]) -> Layout:
        return Layout(tuple(self.axes[axis] for axis in order), self.offset)

    def broadcast(self, shape: Shape) -> Layout:
        """An extent other than 1 is taken to equal the target's."""
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        filled = (axis or merged([(extent, 0)]) for axis, extent in zip(axes, shape, strict=True))
        return Layout(tuple(filled), self.offset)

    def tiled(self, repeats: Shape) -> Layout:
        axes = (merged([(count, 0), *axis]) for count, axis in zip(repeats, self.axes, strict=True))
        return Layout(tuple(axes), self.offset)

    def indexed(self, axis: int, indices: Layout) -> Layout | None:
        """Replaces an axis with those of `indices`, whose addresses are positions along it."""
        stride = stride_of(self.axes[axis])
        if stride is None:
            return None
        axes = (merged((n, step * stride) for n, step in factors) for factors in indices.axes)
        return Layout(
            (*self.axes[:axis], *axes, *self.axes[axis + 1 :]),
            self.offset + indices.offset * stride,
        )

    def inverse(self) -> Layout | None:
        """For a view that permutes its root: where each of the root's elements lands in it."""
        extents = [factor.extent for factor in self.flat]
        landing = {
            factor.stride: (factor.extent, product(extents[place + 1 :]))
            for place, factor in enumerate(self.flat)
        }
        factors: list[tuple[Extent, Extent]] = []
        stride: Extent = 1
        while stride in landing:
            factors.insert(0, landing.pop(stride))
            stride = stride * factors[0][0]
        if self.offset != 0 or len(factors) != len(self.flat):
            return None
        return Layout((merged(factors),))


def align(axes: Sequence[Axis]) -> tuple[Shape, list[Shape]] | None:
    """Splits axes of one extent into the same factors: their extents, and each one's strides."""
    remaining = [list(axis) for axis in axes]
    shape: list[Extent] = []
    strides: list[list[Extent]] = [[] for _ in axes]
    while all(remaining):
        inner = [factors[-1].extent for factors in remaining]
        divisors = (e for e in inner if all(exact_div(other, e) is not None for other in inner))
        if (extent := next(divisors, None)) is None:
            return None
        shape.insert(0, extent)
        for factors, found in zip(remaining, strides, strict=True):
            found.insert(0, factors[-1].stride)
            _take(factors, extent)
    return None if any(remaining) else (tuple(shape), [tuple(found) for found in strides])

"""Where an axis such as the batch runs in a tensor.

An axis is found by its stride in the tensor's own row-major order, which no Reshape changes.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from fuseline_kernels.extents import (
    Extent,
    Shape,
    Symbolic,
    exact_div,
    never_negative,
    product,
    substitute,
    symbol,
    symbols,
    terms,
)
from fuseline_planner.graph import ramps
from fuseline_planner.graph.layout import Factor, Layout


def mentions(layout: Layout) -> set[str]:
    return symbols(layout.offset, *(n for factor in layout.flat for n in factor))


def split(layout: Layout, axis: Extent, stride: Extent) -> tuple[Extent, Layout] | None:
    """The layout's one step in memory along the axis, and the layout without that axis."""
    outer = exact_div(layout.size, axis * stride)
    parts = None if outer is None else layout.reshaped((outer, axis, stride))
    if parts is None or len(parts.axes[1]) != 1:
        return None
    return parts.axes[1][0].stride, Layout(parts.axes[::2], parts.offset)


def _holds(slack: Extent) -> bool:
    """Whether it is at least 0 whenever no axis is empty."""
    return never_negative(substitute(slack, {name: symbol(name) + 1 for name in symbols(slack)}))


def stays_at(layout: Layout, axis: Extent, root_stride: Extent, position: Extent = 0) -> bool:
    """Whether all that a view reads lies at one position along its root's axis."""

    def within(stride: Extent) -> bool:
        return exact_div(stride, axis * root_stride) is None

    parts = (
        Symbolic((term,)) if term[0] else term[1]
        for term in terms(layout.offset - position * root_stride)
    )
    near = tuple(factor for factor in layout.flat if within(factor.stride))
    reach = ramps.bounds(Layout((near,), sum(filter(within, parts))))
    if reach is None or symbols(axis) & symbols(layout.size):
        return False
    return _holds(reach[0]) and _holds(root_stride - 1 - reach[1])


@lru_cache(maxsize=4096)
def carried(layout: Layout, axis: Extent, root_stride: Extent, root_size: Extent) -> Extent | None:
    """The axis's stride in a view whose position n reads its root's position n, and no other."""
    factors: Sequence[Factor] = layout.flat
    for number, (extent, step) in enumerate(factors):
        steps = exact_div(root_stride, step)
        if steps is None or exact_div(extent, axis * steps) is None:
            continue
        # No sign can be told of `width - 2`, but a view that starts at 0 can't run backwards.
        if not (layout.offset == 0 or never_negative(step) or never_negative(steps)):
            continue
        stride = steps * product(factor.extent for factor in factors[number + 1 :])
        found = split(layout, axis, stride)
        # Where the axis is outermost, a view that strayed from its position would leave the root.
        leads = (
            found and root_size == axis * root_stride and not symbols(axis) & symbols(found[1].size)
        )
        if found and (leads or stays_at(found[1], axis, root_stride)):
            return stride
    return None


def dense_stride(shape: Shape, number: int) -> Extent:
    return product(shape[number + 1 :])


def likely_strides(shape: Shape, axis: Extent, *, outermost: bool) -> Iterator[Extent]:
    """Where the axis may be, by the shape alone."""
    for number, extent in enumerate(shape):
        if (rest := exact_div(extent, axis)) is not None:
            for steps in (rest, 1) if outermost else (1, rest):
                yield steps * dense_stride(shape, number)

"""Operators that move elements without computing: each is a step from one layout to another."""

from itertools import accumulate

import numpy as np

from fuseline_kernels.extents import (
    Extent,
    Shape,
    ceil_div,
    floor_div,
    maximum,
    minimum,
    never_negative,
    product,
)
from fuseline_planner.graph.layout import Layout, merged
from fuseline_planner.graph.rules.site import Rule, Site, deferred, is_small, known, need
from fuseline_planner.graph.symbols import Unreadable, is_usual
from fuseline_planner.graph.values import Value

FAR = 2**31 - 2  # exporters spell "to the end" with any bound past this
ENDLESS = 999_999_999  # and tf2onnx with 1,000,000,000, which an axis is assumed not to pass


def identity(site: Site) -> Value:
    return site[0]


def dropout(site: Site) -> Value:
    training = site.optional(2)
    if (training and training.scalar != 0) or not site.uses_only_first_output():
        raise Unreadable
    return identity(site)


def pad(site: Site) -> Value:
    if any(width != 0 for width in site.extents(1)):
        raise Unreadable
    return identity(site)


def _reshaped(site: Site, shape: Shape) -> Value:
    return site.view(lambda layout: layout.reshaped(shape), shape)


def reshape(site: Site) -> Value:
    before, shape = site[0].shape, site.extents(1)
    for axis, extent in enumerate(shape):
        if isinstance(extent, int):
            copies = extent == 0 and not site.attribute("allowzero")
            shape[axis] = need(before[axis : axis + 1] or None)[0] if copies else extent
        elif axis < len(before) and extent != before[axis] and site.symbols.can_assume(extent):
            # At run time 0 would mean "copy this axis", and -1 "whatever is left".
            site.symbols.assume(0 if site.attribute("allowzero") else 1, "<=", extent)
    if -1 in shape:
        others = -product(shape)
        shape[shape.index(-1)] = floor_div(site[0].size, need(others or None))
    if site.symbols.can_assume(product(shape) - site[0].size):
        site.symbols.assume(product(shape), "==", site[0].size)  # or the source fails
    return _reshaped(site, tuple(shape))


def flatten(site: Site) -> Value:
    shape, axis = site[0].shape, site.attribute("axis", 1)
    return _reshaped(site, (product(shape[:axis]), product(shape[axis:])))


def squeeze(site: Site) -> Value:
    shape, given = site[0].shape, site.integers(1, "axes")
    if not given and not all(isinstance(extent, int) for extent in shape):
        raise Unreadable
    axes = site.axes(given) if given else [axis for axis, n in enumerate(shape) if n == 1]
    return _reshaped(site, tuple(n for axis, n in enumerate(shape) if axis not in axes))


def unsqueeze(site: Site) -> Value:
    shape, given = list(site[0].shape), need(site.integers(1, "axes"))
    for axis in sorted(site.axes(given, len(shape) + len(given))):
        shape.insert(axis, 1)
    return _reshaped(site, tuple(shape))


def transpose(site: Site) -> Value:
    axes = list(range(len(site[0].shape)))
    order = list(site.attribute("perm", axes[::-1]))
    if sorted(order) != axes:
        raise Unreadable
    return need(site[0].view(lambda layout: layout.transposed(order)))


def expand(site: Site) -> Value:
    shape = site.symbols.broadcast(site[0].shape, tuple(site.extents(1)))
    return site.view(lambda layout: layout.broadcast(shape), shape)


def tile(site: Site) -> Value:
    repeats = tuple(site.extents(1))
    if len(repeats) != len(site[0].shape):
        raise Unreadable
    return need(site[0].view(lambda layout: layout.tiled(repeats)))


def _cut(site: Site, cuts: dict[int, Layout]) -> Value:
    """Keeps, along each of these axes, the positions of a one-dimensional ramp."""

    def step(layout: Layout) -> Layout | None:
        cut: Layout | None = layout
        for axis, ramp in cuts.items():
            if cut and not ramp.is_dense(layout.shape[axis]):
                cut = cut.indexed(axis, ramp)
        return cut

    shape = tuple(cuts[axis].size if axis in cuts else n for axis, n in enumerate(site[0].shape))
    return site.view(step, shape)


def _bound(site: Site, bound: Extent, extent: Extent, low: int, high: Extent) -> Extent:
    """Where a Slice starts or ends, counted from the front and kept within low and high."""
    if isinstance(bound, int) and abs(bound) >= FAR:
        return high if bound > 0 else low
    if isinstance(bound, int) and abs(bound) >= ENDLESS and site.symbols.can_assume(extent):
        site.symbols.assume(extent, "<=", bound if bound > 0 else -bound - 1)
        return high if bound > 0 else low
    if never_negative(-bound) and bound != 0:
        site.symbols.assume(1, "<=", -bound)
        position = bound + extent
    else:
        site.symbols.expect(0, bound)
        position = bound
    # A fixed bound on an axis that varies is a truncation; any other is meant to be in range.
    truncates = isinstance(bound, int) and abs(bound) > 1
    in_range = is_usual(position - low) and is_usual(high - position)
    if truncates or not (in_range and site.symbols.can_assume(position, extent)):
        return site.symbols.settled(maximum(low, site.symbols.settled(minimum(position, high))))
    site.symbols.assume(low, "<=", position)
    site.symbols.assume(position, "<=", high)
    return position


def slice_(site: Site) -> Value:
    starts, ends = site.extents(1), site.extents(2)
    axes = site.axes(site.integers(3) or range(len(starts)))
    steps = site.integers(4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(set(axes)) == len(steps) or 0 in steps:
        raise Unreadable
    cuts = {}
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        extent = site[0].shape[axis]
        last = extent if step > 0 else extent - 1
        if step < 0 and isinstance(end, int) and end >= FAR:
            raise Unreadable  # ORT reads this as "to the front", and the standard as "nothing"
        start = _bound(site, start, extent, 0, last)
        end = _bound(site, end, extent, 0 if step > 0 else -1, last)
        span = end - start if step > 0 else start - end
        if site.symbols.can_assume(span) and is_usual(span) and not isinstance(end, int):
            site.symbols.assume(0, "<=", span)
        else:
            span = site.symbols.settled(maximum(span, 0))
        cuts[axis] = Layout.of((ceil_div(span, abs(step)),), [step], start)
    return _cut(site, cuts)


def split(site: Site) -> list[Value]:
    axis, count = site.axis(0), len(site.node.outputs)
    extent = site[0].shape[axis]
    widths = site.extents(1) if site.optional(1) else list(site.attribute("split", ()))
    if not widths:
        width = ceil_div(extent, count)
        widths = [*[width] * (count - 1), extent - width * (count - 1)]
    site.symbols.assume(sum(widths), "==", extent)
    pieces = zip(widths, accumulate(widths, initial=0), strict=False)
    ramps = [Layout.of((width,), [1], start) for width, start in pieces]
    need(site[0].layout.indexed(axis, ramps[0]))
    return [_cut(site, {axis: ramp}) for ramp in ramps]


def _rejoined(parts: list[Value], axis: int) -> Value | None:
    """Evenly spaced views of one root, such as its channels in reverse, are one view of it."""
    first = parts[0].layout
    gap = parts[1].layout.offset - first.offset
    for place, part in enumerate(parts):
        expected = Layout(first.axes, first.offset + gap * place)
        if part.root is not parts[0].root or part.layout != expected:
            return None
    axes = list(first.axes)
    axes[axis] = merged([(len(parts), gap), *axes[axis]])
    return parts[0].restrided(Layout(tuple(axes), first.offset))


def concat(site: Site) -> Value:
    parts, axis, dtype = site.operands, site.axis(0), site[0].dtype
    if any(len(part.shape) != len(parts[0].shape) for part in parts):
        raise Unreadable
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    # ORT overlooks the other extents of an empty part, so take the shape from a non-empty one.
    shape = list(max(parts, key=lambda part: never_negative(part.shape[axis] - 1)).shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    others = {(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}
    if len(others) == 1 and all(map(is_small, parts)):
        return known(np.concatenate([part.array() for part in parts], axis), dtype)
    if len(others) == 1 and all(part.is_constant for part in parts):
        return deferred(lambda *arrays: np.concatenate(arrays, axis), parts, dtype, tuple(shape))
    for part in parts:
        for place, (ours, theirs) in enumerate(zip(shape, part.shape, strict=True)):
            if place != axis and site.symbols.can_assume(ours - theirs):
                site.symbols.assume(ours, "==", theirs)
    joined = _rejoined(parts, axis)
    return joined or site.operation("concat", parts, dtype, tuple(shape), axis=axis)


RULES: dict[str, Rule] = {
    "Concat": concat,
    "Dropout": dropout,
    "Expand": expand,
    "Flatten": flatten,
    "Identity": identity,
    "Pad": pad,
    "Reshape": reshape,
    "Slice": slice_,
    "Split": split,
    "Squeeze": squeeze,
    "Tile": tile,
    "Transpose": transpose,
    "Unsqueeze": unsqueeze,
}

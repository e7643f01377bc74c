"""Operators that make sizes and indices, and the gathers that use them."""

from contextlib import suppress
from functools import reduce

import numpy as np

from fuseline_kernels.extents import (
    Extent,
    ceil_div,
    evaluate,
    maximum,
    never_negative,
    product,
    symbols,
)
from fuseline_kernels.tensors import Array
from fuseline_planner.graph import ramps
from fuseline_planner.graph.layout import Layout, stride_of
from fuseline_planner.graph.rules.site import SMALL, Rule, Site, is_small, known, need
from fuseline_planner.graph.symbols import Unreadable, is_usual
from fuseline_planner.graph.values import Value, made_by

INT64 = np.dtype(np.int64)


def shape(site: Site) -> Value:
    extents = site[0].shape[site.attribute("start", 0) : site.attribute("end")]
    return known(np.array(extents, object), INT64)


def size(site: Site) -> Value:
    return known(np.array(site[0].size, object), INT64)


def reduce_prod(site: Site) -> Value:
    x = site[0]
    is_shape = x.dtype == INT64 or x.root.symbolic  # which tf2onnx casts to int32 or float
    if not is_shape or len(x.shape) != 1 or site.attribute("noop_with_empty_axes"):
        raise Unreadable
    total = np.array(product(site.extents(0)), object)
    return known(total.reshape(1) if site.attribute("keepdims", 1) else total, x.dtype)


def _fixed_integers(value: Value) -> Array:
    """The elements of a small constant, or of a ramp that no request changes."""
    if not (isinstance(value.size, int) and value.size <= SMALL):
        raise Unreadable
    if value.is_constant:
        return value.array()
    ramp = need(ramps.ramp_of(value))
    if symbols(ramp.offset, *(n for factor in ramp.flat for n in factor)):
        raise Unreadable
    elements = np.array(ramp.offset)
    for extent, stride in ramp.flat:
        elements = np.add.outer(elements, np.arange(evaluate(extent, {})) * evaluate(stride, {}))
    return elements.reshape([evaluate(extent, {}) for extent in value.shape])


def non_zero(site: Site) -> Value:
    """Of `Range < counts`, which is how torch spells repeat_interleave."""
    low, high = map(_fixed_integers, need(made_by(site[0], "less")).inputs)
    if not site[0].shape or low.shape != site[0].shape:
        raise Unreadable
    return known(np.stack(np.nonzero(low < high)), INT64)


def constant_of_shape(site: Site) -> Value:
    given = site.attribute("value")
    element = np.float32(0) if given is None else given.numpy().reshape(())
    return known(element, element.dtype).broadcast(tuple(site.extents(0)))


def range_(site: Site) -> Value:
    if any(value.size != 1 for value in site.operands):
        raise Unreadable
    (start,), (limit,), (step,) = site.extents(0), site.extents(1), need(site.integers(2))
    span = limit - start if need(step or None) > 0 else start - limit
    if site.symbols.can_assume(span) and is_usual(span):
        site.symbols.assume(0, "<=", span)
    else:
        span = site.symbols.settled(maximum(span, 0))
    extents = (ceil_div(span, abs(step)),)
    if site[0].dtype.kind != "i":
        return site.operation("opaque", site.operands, site[0].dtype, extents)
    ramp = Layout.of(extents, [step], start)
    return Value(None, site[0].dtype, Layout.dense(extents), ramp=ramp)


def _positions(site: Site, indices: Value, extent: Extent) -> Layout:
    """The ramp of `indices`, which is then within an axis of this extent."""
    ramp = need(ramps.ramp_of(indices))
    low, high = need(ramps.bounds(ramp))
    if never_negative(-high - 1):
        ramp, low, high = Layout(ramp.axes, ramp.offset + extent), low + extent, high + extent
    site.symbols.expect(0, low)
    site.symbols.assume(high + 1, "<=", extent)
    return ramp


def gather(site: Site) -> Value:
    data, indices, axis = site[0], site[1], site.axis(0)
    with suppress(Unreadable):
        ramp = _positions(site, indices, data.shape[axis])
        return need(data.view(lambda layout: layout.indexed(axis, ramp)))
    if is_small(data) and is_small(indices) and indices.is_constant:
        with suppress(IndexError):
            return known(np.take(data.array(), indices.array(), axis), data.dtype)
    extents = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
    return site.operation("gather", [data, indices], data.dtype, extents, axis=axis)


def _coordinates(indices: Value) -> list[Value]:
    """The tensors that were stacked along the last axis to make `indices`."""
    stack = need(made_by(indices, "concat"))
    if stack.result.shape != indices.shape or stack.attributes["axis"] != len(indices.shape) - 1:
        raise Unreadable
    return [need(part.reshaped(indices.shape[:-1])) for part in stack.inputs]


def gather_nd(site: Site) -> Value:
    data, indices = site[0], site[1]
    depth = need(indices.shape[-1:] or None)[0]
    if site.attribute("batch_dims", 0) or not isinstance(depth, int) or depth > len(data.shape):
        raise Unreadable
    extents = (*indices.shape[:-1], *data.shape[depth:])
    if depth == 1:
        rows = need(indices.reshaped(indices.shape[:-1]))
        return site.operation("gather", [data, rows], data.dtype, extents, axis=0)
    coordinates = _coordinates(indices)
    positions = [_positions(site, *pair) for pair in zip(coordinates, data.shape, strict=False)]

    def step(layout: Layout) -> Layout | None:
        with suppress(Unreadable):
            strides = (need(stride_of(axis)) for axis in layout.axes)
            terms = map(ramps.times, positions, strides)
            total = reduce(lambda a, b: need(ramps.plus(a, b)), terms)
            return Layout((*total.axes, *layout.axes[depth:]), layout.offset + total.offset)
        return None

    return site.view(step, extents)


RULES: dict[str, Rule] = {
    "ConstantOfShape": constant_of_shape,
    "Gather": gather,
    "GatherND": gather_nd,
    "NonZero": non_zero,
    "Range": range_,
    "ReduceProd": reduce_prod,
    "Shape": shape,
    "Size": size,
}

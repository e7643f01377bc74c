"""Reductions and whole layers. An operation keeps the attributes that a matcher must check."""

from functools import partial
from typing import Any

import numpy as np

from fuseline_kernels.extents import Extent, ceil_div, floor_div, maximum, product
from fuseline_planner.graph.rules import opaque
from fuseline_planner.graph.rules.site import Rule, Site, is_small, known, need
from fuseline_planner.graph.symbols import Unreadable
from fuseline_planner.graph.values import Value


def _reduction(kind: str, site: Site) -> Value:
    x, given = site[0], site.integers(1, "axes")
    if not given and site.attribute("noop_with_empty_axes"):
        raise Unreadable
    axes = sorted(set(site.axes(given or range(len(x.shape)))))
    keeps = site.attribute("keepdims", 1)
    shape = (
        1 if axis in axes else n for axis, n in enumerate(x.shape) if keeps or axis not in axes
    )
    return site.operation(kind, [x], x.dtype, tuple(shape), axes=axes)


def reduce_max(site: Site) -> Value:
    """torch's repeat_interleave takes the largest of its counts, and that becomes an extent."""
    x = site[0]
    is_counts = x.dtype.kind == "i" and len(x.shape) == 1 and is_small(x) and x.is_constant
    if not (is_counts and x.size) or site.attribute("noop_with_empty_axes"):
        return _reduction("max_over", site)
    return known(x.array().max(keepdims=bool(site.attribute("keepdims", 1))), x.dtype)


def softmax(site: Site) -> Value:
    x = site[0]
    # Before opset 13, Softmax flattens everything from its axis on.
    axes = [site.axis(-1)] if site.opset >= 13 else list(range(site.axis(1), len(x.shape)))
    return site.operation("softmax", [x], x.dtype, x.shape, axes=axes)


def _norm(centred: bool, site: Site) -> Value:
    x = site[0]
    shapes = [value.shape for value in site.operands]
    if not site.uses_only_first_output() or site.symbols.broadcast(*shapes) != x.shape:
        raise Unreadable
    return site.operation(
        "norm",
        [value.broadcast(x.shape) for value in site.operands],
        site[1].dtype,
        x.shape,
        centred=centred,
        width=product(x.shape[site.axis(-1) :]),
        epsilon=site.attribute("epsilon", 1e-5),
    )


def batch_norm(site: Site) -> Value:
    if site.attribute("training_mode") or len(site.node.outputs) > 1:
        raise Unreadable
    epsilon = site.attribute("epsilon", 1e-5)
    return site.operation(
        "batch_norm", site.operands, site[0].dtype, site[0].shape, epsilon=epsilon
    )


def convolution(site: Site) -> Value:
    x, weight = site[0], site[1]
    rank = len(x.shape) - 2
    strides = tuple(site.attribute("strides") or [1] * rank)
    dilations = tuple(site.attribute("dilations") or [1] * rank)
    pads: list[Extent] = list(site.attribute("pads") or [0] * 2 * rank)
    if not 0 < rank == len(weight.shape) - 2 == len(strides) == len(dilations) == len(pads) / 2:
        raise Unreadable
    channels = weight.shape[1] * site.attribute("group", 1)
    if site.symbols.can_assume(x.shape[1] - channels):
        site.symbols.assume(x.shape[1], "==", channels)  # or the source fails
    padding, extents = site.attribute("auto_pad", "NOTSET"), []
    for axis, (extent, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        reach = (weight.shape[2 + axis] - 1) * dilations[axis] + 1
        if padding.startswith("SAME"):
            total = maximum((ceil_div(extent, stride) - 1) * stride + reach - extent, 0)
            pads[axis] = floor_div(total if padding == "SAME_UPPER" else total + 1, 2)
            pads[axis + rank] = total - pads[axis]
        extents.append(floor_div(extent + pads[axis] + pads[axis + rank] - reach, stride) + 1)
    return site.operation(
        "convolution",
        site.operands,
        x.dtype,
        (x.shape[0], weight.shape[0], *extents),
        strides=strides,
        dilations=dilations,
        pads=tuple(pads),
        groups=site.attribute("group", 1),
    )


def _scaled(extent: Extent, scale: float) -> Extent:
    """ORT multiplies in fp32, which is exact for a power of two or a small whole number."""
    if isinstance(extent, int):
        return int(np.float32(extent) * np.float32(scale))
    numerator, denominator = float(scale).as_integer_ratio()
    if max(numerator, denominator) > 64:
        raise Unreadable
    return floor_div(extent * numerator, denominator)


def resize(site: Site) -> Value:
    x, sizes = site[0], site.optional(3)
    axes = site.axes(site.attribute("axes") or range(len(x.shape)))
    if site.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unreadable
    scales: dict[int, float] = {}
    if sizes and sizes.size != 0:
        extents = dict(zip(axes, site.extents(3), strict=False))
    elif is_small(site[2]):
        scales = dict(zip(axes, site[2].array().tolist(), strict=False))
        extents = {axis: _scaled(x.shape[axis], scale) for axis, scale in scales.items()}
    else:
        raise Unreadable
    shape = tuple(extents.get(axis, extent) for axis, extent in enumerate(x.shape))
    given: dict[str, Any] = {name: site.attribute(name) for name in site.node.attributes}
    coordinates = given.get("coordinate_transformation_mode")
    need(None if coordinates == "tf_crop_and_resize" and scales else True)
    return site.operation("resize", [x], x.dtype, shape, scales=scales, **given)


def _as_it_is(kind: str, site: Site) -> list[Value]:
    """An operation with the node's own attributes, and its operands by position."""
    given = {name: site.attribute(name) for name in site.node.attributes}
    results = opaque.inferred(site)
    if not all(result.ranked for result in results) or any(x.size == 0 for x in site.operands):
        raise Unreadable
    site.produce(kind, site.operands, results, operands=dict(enumerate(site.inputs)), **given)
    return results


def attention(site: Site) -> list[Value]:
    mask, past = site.optional(3), site.optional(4)
    if len(site[1].shape) not in (3, 4):
        raise Unreadable
    keys = site[1].shape[-2] + (past.shape[-2] if past else 0)
    if mask:
        wanted = (site[0].shape[0], 1, site[0].shape[-2], keys)
        for ours, theirs in zip(mask.shape[::-1], wanted[::-1], strict=False):
            if 1 not in (ours, theirs) and site.symbols.can_assume(ours - theirs):
                site.symbols.assume(ours, "==", theirs)
    return _as_it_is("attention", site)


RULES: dict[str, Rule] = {
    "Attention": attention,
    "BatchNormalization": batch_norm,
    "Conv": convolution,
    "LayerNormalization": partial(_norm, True),
    "RMSNormalization": partial(_norm, False),
    "ReduceMax": reduce_max,
    "ReduceMean": partial(_reduction, "mean_over"),
    "ReduceSum": partial(_reduction, "sum_over"),
    "Resize": resize,
    "RotaryEmbedding": partial(_as_it_is, "rotary_embedding"),
    "SimplifiedLayerNormalization": partial(_norm, False),  # ORT's name for RMSNormalization
    "Softmax": softmax,
    "TopK": partial(_as_it_is, "top_k"),
    "Trilu": partial(_as_it_is, "triangle"),
}

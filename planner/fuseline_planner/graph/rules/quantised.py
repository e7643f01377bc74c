"""Quantised operators. Each product is a `matmul` whose weight knows how it is stored."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from fuseline_kernels.tensors import Array, DType
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.quantised import Quantised
from fuseline_planner.graph.rules import pointwise
from fuseline_planner.graph.rules.products import product_of
from fuseline_planner.graph.rules.site import Rule, Site, UnknownFormat, deferred, need
from fuseline_planner.graph.symbols import Unreadable
from fuseline_planner.graph.values import FLOATS, Value
from fuseline_planner.rewriting.quantised.patterns import (
    INT8_ACCURACY_LEVEL,
    dynamic_product_behind,
    pair_behind,
)
from fuseline_planner.rewriting.quantised.unrounding import dequantised_parts

_BITS: dict[str, Literal[4, 8]] = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}


def _loader(value: Value) -> Callable[[], Array] | None:
    """Of a constant, also one of a 4-bit type, which no other rule reads."""
    if value.is_constant:
        return value.array
    source = value.source
    if isinstance(source, ir.Value) and source.const_value and not source.is_graph_input():
        return source.const_value.numpy
    return None


def _constant(value: Value, what: str) -> Callable[[], Array]:
    if (load := _loader(value)) is None:
        raise UnknownFormat(f"its {what} are not constant")
    return load


def _signed(integers: Array, middle: int) -> Array:
    return integers.astype(np.int8, copy=False) - np.array(middle).astype(np.int8)


def _matrix(stored: Quantised, dtype: DType, shape: tuple[Any, ...]) -> Value:
    def load() -> Array:
        return stored.floats().astype(dtype)

    return Value(None, dtype, Layout.dense(shape), load=load, quantised=stored)


def _weight(
    integers: Value, scale: Value, zero_point: Value | None, axis: int = 1, size: int = 0
) -> Value:
    """It has one scale, or one for each place along the axis, or for each block of this size."""
    bits = _BITS.get(integers.dtype.name)
    if bits is None:
        raise UnknownFormat(f"no kernel supports weights of the type {integers.dtype.name}")
    if len(integers.shape) != 2 or integers.size == 0:
        raise UnknownFormat("its weight is not one matrix")
    shape: Any = integers.shape
    load, scales = _constant(integers, "weights"), _constant(scale, "scales")
    zeros = _constant(zero_point, "zero points")() if zero_point else np.zeros(())
    block = [1, 1] if size else [*shape]
    if size or scale.size != 1 or zeros.size != 1:
        block[axis] = size or 1
    counts = tuple(-(-extent // each) for extent, each in zip(shape, block, strict=True))
    if not {scale.size, zeros.size} <= {1, counts[0] * counts[1]}:
        raise UnknownFormat("its scales or zero points do not fit its weight")

    def by_block(numbers: Array) -> Array:
        found = numbers.astype(np.float32).reshape(counts if numbers.size > 1 else ())
        return np.broadcast_to(found, counts)

    middle = 2 ** (bits - 1) if integers.dtype.name.startswith("u") else 0
    moved = by_block(zeros) - middle
    stored = Quantised(
        bits,
        (block[0], block[1]),
        "integer" if moved.any() else "none",
        lambda: _signed(load(), middle),
        lambda: by_block(scales()),
        lambda: moved,
    )
    return _matrix(stored, scale.dtype, shape)


def _along(site: Site, value: Value) -> Value:
    """A scale or a zero point, lined up with the tensor that it is for."""
    if value.size == 1:
        return need(value.reshaped(()))
    if site.attribute("block_size"):
        raise Unreadable
    return need(value.reshaped((value.size, *[1] * (len(site[0].shape) - 1 - site.axis(1)))))


def quantize_linear(site: Site) -> Value:
    """Of a float weight, as training with quantisation leaves it."""
    x, scale, zero_point = site[0], site[1], site[2]
    plain = x.dtype == scale.dtype == np.float32 and zero_point.dtype in (np.int8, np.uint8)
    if not (plain and all(value.is_constant for value in site.operands)):
        raise Unreadable
    limits = np.iinfo(zero_point.dtype)
    return deferred(
        lambda x, scale, zero: np.clip(np.rint(x / scale) + zero, limits.min, limits.max),
        [x, _along(site, scale), _along(site, zero_point)],
        zero_point.dtype,
        x.shape,
    )


def dequantize_linear(site: Site) -> Value:
    x, scale, zero_point = site[0], site[1], site.optional(2)
    if scale.dtype not in FLOATS or site.attribute("output_dtype"):
        raise Unreadable
    if pair := pair_behind(site.node.outputs[0]):
        given = site.values[pair.x]
        if not given.ranked or given.dtype != np.float32:
            raise Unreadable
        if given.is_constant:  # such as a scale that is computed from the head size
            return deferred(pair.grid.rounded, [given], given.dtype, given.shape)
        return site.operation("to_grid", [given], given.dtype, given.shape, grid=pair.grid)
    if _loader(x) and len(x.shape) == 2:
        return _weight(x, scale, zero_point, site.axis(1), site.attribute("block_size", 0))
    if all(value.is_constant for value in site.operands) and x.size in (1, *x.shape):  # a vector
        return deferred(
            lambda x, scale, zero=0: (x.astype(np.int64) - zero).astype(np.float32) * scale,
            [x, *(_along(site, value) for value in site.operands[1:])],
            scale.dtype,
            x.shape,
        )
    if not _loader(x) and x.dtype in (np.int16, np.uint16):
        raise UnknownFormat(f"no kernel supports activations of the type {x.dtype.name}")
    if _loader(x) or x.dtype not in (np.int8, np.uint8) or scale.size != 1:
        raise Unreadable
    numbers = {"scale": need(scale.scalar), "zero": need(zero_point.scalar) if zero_point else 0.0}
    return site.operation("dequantise", [x], scale.dtype, x.shape, **numbers)


def mul(site: Site) -> Value:
    """It may be the last node of a dynamically quantised product, or of a weight."""
    result = site.node.outputs[0]
    found = dynamic_product_behind(result)
    parts = (found.weight, found.scale, found.zero_point) if found else dequantised_parts(result)
    if parts is None:
        return pointwise.plain("mul", site)
    integers, scale, zero_point = parts
    zeros = site.values[zero_point] if zero_point else None
    try:
        weight = _weight(site.values[integers], site.values[scale], zeros)
    except UnknownFormat:  # the MatMulInteger is reported
        return pointwise.plain("mul", site)
    if found is None:
        return weight
    whole = replace(site, earlier=found.nodes[:-1])
    return product_of(whole, site.values[found.x], weight, rounding="by_tensor")


def matmul_integer(site: Site) -> Value:
    """This is reported only where `mul` does not take the node in."""
    raise UnknownFormat(
        "a kernel needs its first operand from DynamicQuantizeLinear, a constant matrix as its "
        "second, and its result cast and multiplied by the product of their scales"
    )


def _unpacked(packed: Array, bits: int, rows: int) -> Array:
    """Signed numbers, from bytes that hold the low half first."""
    numbers = packed.reshape(rows, -1)
    if bits == 4:
        numbers = np.stack([numbers & 15, numbers >> 4], -1).reshape(rows, -1)
    return _signed(numbers, 2 ** (bits - 1))


def matmul_nbits(site: Site) -> Value:
    x, zero_point, bias = site[0], site.optional(3), site.optional(5)
    depth, width, size = (site.attribute(name, 0) for name in ("K", "N", "block_size"))
    bits = site.attribute("bits", 4)
    if bits not in (4, 8):
        raise UnknownFormat(f"no kernel supports weights of {bits} bits")
    if site.optional(4):
        raise UnknownFormat("no kernel supports its g_idx, which reorders the blocks")
    known = {"K", "N", "accuracy_level", "bits", "block_size"}
    for name, attribute in site.node.attributes.items():
        if name not in known and attribute.value:
            raise UnknownFormat(f"no kernel supports its {name}")
    if min(depth, width, size) <= 0:
        raise Unreadable
    blocks, is_packed = -(-depth // size), bool(zero_point and zero_point.dtype == np.uint8)
    sizes = [(site[1], blocks * size * bits // 8), (site[2], blocks)]
    sizes += [(zero_point, -(-blocks * bits // 8) if is_packed else blocks)] if zero_point else []
    if any(value.size != width * count for value, count in sizes):
        raise UnknownFormat("its weights, scales or zero points do not fit K and N")
    load, scales = _constant(site[1], "weights"), _constant(site[2], "scales")
    zeros = zero_point and _constant(zero_point, "zero points")

    def zero_points() -> Array:
        if zeros is None:
            return np.zeros((width, blocks), np.float32)
        if is_packed:
            return _unpacked(zeros(), bits, width)[:, :blocks].astype(np.float32)
        return np.asarray(zeros().astype(np.float32).reshape(width, blocks) - 2 ** (bits - 1))

    stored = Quantised(
        bits,
        (1, size),
        "none" if zeros is None else "integer" if is_packed else "float",
        lambda: _unpacked(load(), bits, width)[:, :depth],
        lambda: scales().astype(np.float32).reshape(width, blocks),
        zero_points,
    )
    weight = _matrix(stored, x.dtype, (width, depth)).swapped()
    given: dict[str, Any] = {"beta": 1.0} if bias else {}
    if site.attribute("accuracy_level") == INT8_ACCURACY_LEVEL:
        given["rounding"] = "by_block"
    return product_of(site, x, weight, *filter(None, [bias]), **given)


RULES: dict[str, Rule] = {
    "DequantizeLinear": dequantize_linear,
    "MatMulInteger": matmul_integer,
    "Mul": mul,
    "QuantizeLinear": quantize_linear,
    "com.microsoft.DequantizeLinear": dequantize_linear,
    "com.microsoft.MatMulNBits": matmul_nbits,
}

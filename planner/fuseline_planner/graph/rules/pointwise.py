"""Operators on single elements. On constants, extents and ramps they are evaluated away."""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from fuseline_kernels.extents import (
    Extent,
    Shape,
    Symbolic,
    exact_div,
    floor_div,
    maximum,
    minimum,
    never_negative,
)
from fuseline_kernels.problems.functions import FUNCTIONS
from fuseline_kernels.tensors import DType
from fuseline_planner.graph import ramps
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.rules.site import Rule, Site, deferred, is_small, known, need
from fuseline_planner.graph.rules.views import identity
from fuseline_planner.graph.symbols import Unreadable
from fuseline_planner.graph.values import FLOATS, Value, made_by

BOOL = np.dtype(bool)
CONDITIONS = {"less", "less_equal", "equal", "isnan", "not", "and", "or"}


def _at_most(a: Extent, b: Extent) -> bool:
    if never_negative(b - a) or never_negative(a - b - 1):
        return never_negative(b - a)
    raise Unreadable


def _divided(a: Extent, b: Extent) -> Extent:
    """ONNX rounds integers toward zero, which is down only where neither is negative."""
    if b == 0 or not (never_negative(a) and never_negative(b)):
        raise Unreadable
    return floor_div(a, b)


ON_EXTENTS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _divided,
    "mod": lambda a, b: a % b if isinstance(a, int) and b else a - b * _divided(a, b),
    "min": minimum,
    "max": maximum,
    "abs": lambda a: maximum(a, -a),
    "less_equal": _at_most,
    "less": lambda a, b: _at_most(a + 1, b),
    "equal": lambda a, b: a == b or (_at_most(a, b) and _at_most(b, a)),
    "where": lambda condition, a, b: a if condition else b,
}


_ON_WHOLE_FLOATS: dict[str, Callable[..., Any]] = {
    **{kind: ON_EXTENTS[kind] for kind in ("add", "sub", "mul")},
    "div": lambda a, b: need(exact_div(a, b)),
    "floor": lambda a: a,
    "ceil": lambda a: a,
}


def _fraction(number: Symbolic | float) -> tuple[Extent, Extent]:
    """The numerator and denominator, if fp32 multiplies an extent by the number exactly."""
    if isinstance(number, Symbolic):
        return number, 1
    if not abs(number) < 2**24 or float(number).as_integer_ratio()[1] > 64:
        raise Unreadable
    return float(number).as_integer_ratio()


def _whole(number: Symbolic | float) -> Extent:
    top, bottom = _fraction(number)
    return need(top if bottom == 1 else None)


def _ramp(kind: str, operands: list[Value]) -> Layout | None:
    if kind not in ("add", "sub", "mul") or not any(value.root.ramp for value in operands):
        return None
    a, b = map(ramps.ramp_of, operands)
    if a is None or b is None:
        return None
    if kind != "mul":
        return ramps.plus(a, b if kind == "add" else ramps.times(b, -1))
    level = [all(factor.stride == 0 for factor in ramp.flat) for ramp in (a, b)]
    return ramps.times(b, a.offset) if level[0] else ramps.times(a, b.offset) if level[1] else None


def _on_float_extents(kind: str, operands: list[Value], dtype: DType) -> Value | None:
    """Shape arithmetic that an exporter does in floats, as long as the results are whole."""
    if not any(value.root.symbolic for value in operands) or not all(map(is_small, operands)):
        return None
    if dtype not in FLOATS or dtype.itemsize < 4 or kind not in _ON_WHOLE_FLOATS:
        return None
    with suppress(Unreadable):
        arrays = (np.frompyfunc(_whole, 1, 1)(value.array().astype(object)) for value in operands)
        elements = np.frompyfunc(_ON_WHOLE_FLOATS[kind], len(operands), 1)(*arrays)
        return known(np.asarray(elements, object), dtype)
    return None


def _rounded(x: Value, dtype: DType, *, up: bool = False) -> Value | None:
    """Extents times or over constants, such as `height / 2`, rounded to whole numbers."""
    operation = made_by(x, "mul", "div")
    if operation is None or x.dtype not in FLOATS or x.dtype.itemsize < 4:
        return None
    operands = operation.inputs
    if not any(value.root.symbolic for value in operands) or not all(map(is_small, operands)):
        return None

    def rounded(a: Any, b: Any) -> Extent:
        (top, bottom), factor = _fraction(a), _fraction(b)
        more_top, more_bottom = factor if operation.kind == "mul" else factor[::-1]
        top, bottom = top * more_top, bottom * more_bottom
        return _divided(top + bottom - 1 if up else top, bottom)

    with suppress(Unreadable):
        elements = np.frompyfunc(rounded, 2, 1)(*(v.array().astype(object) for v in operands))
        return known(np.asarray(elements, object).reshape(cast("Any", x.shape)), dtype)
    return None


def _evaluated(
    site: Site, kind: str, operands: list[Value], dtype: DType, shape: Shape
) -> Value | None:
    if not any(value.dtype in FLOATS for value in operands):
        if kind in ON_EXTENTS and all(map(is_small, operands)):
            with suppress(Unreadable, OverflowError):
                apply = np.frompyfunc(ON_EXTENTS[kind], len(operands), 1)
                elements = apply(*(value.array().astype(object) for value in operands))
                if kind in ("min", "max"):
                    elements = np.frompyfunc(site.symbols.settled, 1, 1)(elements)
                return known(np.asarray(elements, object), dtype)
        if ramp := _ramp(kind, operands):
            return Value(None, dtype, Layout.dense(shape), ramp=ramp)
    if extents := _on_float_extents(kind, operands, dtype):
        return extents
    if kind in ("floor", "ceil") and (extents := _rounded(operands[0], dtype, up=kind == "ceil")):
        return extents
    exact = dtype in FLOATS or dtype == BOOL
    if kind in FUNCTIONS and exact and all(value.is_constant for value in operands):
        return deferred(FUNCTIONS[kind], operands, dtype, shape)
    return None


def _pointwise(site: Site, kind: str, operands: list[Value], **attributes: Any) -> Value:
    shape = site.symbols.broadcast(*(value.shape for value in operands))
    operands = [value.broadcast(shape) for value in operands]
    dtype = BOOL if kind in CONDITIONS else operands[kind == "where"].dtype
    if kind == "max" and dtype in FLOATS and any(value.scalar == 0 for value in operands):
        kind, operands = "relu", [operands[operands[0].scalar == 0]]
    folded = _evaluated(site, kind, operands, dtype, shape)
    return folded or site.operation(kind, operands, dtype, shape, **attributes)


def plain(kind: str, site: Site) -> Value:
    return _pointwise(site, kind, site.operands)


def _mirrored(kind: str, site: Site) -> Value:
    return _pointwise(site, kind, site.operands[::-1])


def _variadic(kind: str, site: Site) -> Value:
    if len(site.operands) == 1:
        return identity(site)
    return plain(kind if len(site.operands) == 2 else f"{kind}_of_many", site)


def _with_attributes(kind: str, defaults: dict[str, float], site: Site) -> Value:
    given = {name: float(site.attribute(name, default)) for name, default in defaults.items()}
    return _pointwise(site, kind, site.operands, **given)


def reciprocal(site: Site) -> Value:
    return _pointwise(site, "div", [known(1, site[0].dtype), site[0]])


def modulo(site: Site) -> Value:
    return plain("fmod" if site.attribute("fmod") else "mod", site)


def gelu(site: Site) -> Value:
    return plain("gelu_tanh" if site.attribute("approximate") == "tanh" else "gelu", site)


def swish(site: Site) -> Value:
    return plain(need("silu" if site.attribute("alpha", 1.0) == 1 else None), site)


def clip(site: Site) -> Value:
    low, high = site.optional(1), site.optional(2)
    if not (low or high):
        return identity(site)
    return plain("clip" if low and high else "max" if low else "min", site)


def _cast(site: Site, dtype: DType) -> Value:
    x = site[0]
    if dtype == x.dtype:
        return identity(site)
    if not all(kind in FLOATS or kind.kind in "biu" for kind in (dtype, x.dtype)):
        raise Unreadable
    if x.is_constant:
        return deferred(np.asarray, [x], dtype, x.shape)
    if is_small(x) and dtype.kind in "if" and dtype.itemsize >= 4:
        return known(x.array(), dtype)
    if dtype.kind == "i" and dtype.itemsize >= 4 and (extents := _rounded(x, dtype)):
        return extents
    if dtype.kind == "i" and dtype.itemsize >= 4 and x.root.ramp and (ramp := ramps.ramp_of(x)):
        return Value(None, dtype, Layout.dense(x.shape), ramp=ramp)
    return site.operation("cast", [x], dtype, x.shape)


SAME_NAME = (
    "Abs Add And Atan Ceil Cos Div Equal Erf Exp Floor IsNaN Less Log Mul Neg Not Or Pow Relu "
    "Sigmoid Sin Sqrt Sub Tanh Where HardSwish PRelu Sign Xor Mean BitShift BitwiseAnd BitwiseOr "
    "BitwiseXor"
)
RULES: dict[str, Rule] = {
    **{name: partial(plain, name.lower()) for name in SAME_NAME.split()},
    "Cast": lambda site: _cast(site, ir.DataType(site.attribute("to")).numpy()),
    "CastLike": lambda site: _cast(site, site[1].dtype),
    "Clip": clip,
    "Gelu": gelu,
    "Greater": partial(_mirrored, "less"),
    "GreaterOrEqual": partial(_mirrored, "less_equal"),
    "HardSigmoid": partial(_with_attributes, "hardsigmoid", {"alpha": 0.2, "beta": 0.5}),
    "LeakyRelu": partial(_with_attributes, "leakyrelu", {"alpha": 0.01}),
    "LessOrEqual": partial(plain, "less_equal"),
    "Max": partial(_variadic, "max"),
    "Min": partial(_variadic, "min"),
    "Mod": modulo,
    "Reciprocal": reciprocal,
    "Sum": partial(_variadic, "add"),
    "Swish": swish,
}

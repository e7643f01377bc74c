"""The closed set of functions of single elements, in fp32. Conditions are 1.0 or 0.0."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def unary(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "relu":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif FUNCTION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        x = x * _sigmoid(1.5957691216057308 * x * (1.0 + 0.044715 * x * x))
    elif FUNCTION == "silu":
        x = x * _sigmoid(x)
    elif FUNCTION == "sigmoid":
        x = _sigmoid(x)
    elif FUNCTION == "tanh":
        x = libdevice.tanh(x)
    elif FUNCTION == "erf":
        x = tl.erf(x)
    elif FUNCTION == "exp":
        x = libdevice.exp(x)
    elif FUNCTION == "log":
        x = tl.log(x)
    elif FUNCTION == "sqrt":
        x = tl.sqrt_rn(x)
    elif FUNCTION == "sin":
        x = tl.sin(x)
    elif FUNCTION == "cos":
        x = tl.cos(x)
    elif FUNCTION == "atan":
        x = libdevice.atan(x)
    elif FUNCTION == "neg":  # Triton's minus is 0 - x, which leaves a zero's sign as it is
        x = x * -1.0
    elif FUNCTION == "abs":
        x = tl.abs(x)
    elif FUNCTION == "floor":
        x = tl.floor(x)
    elif FUNCTION == "ceil":
        x = tl.ceil(x)
    elif FUNCTION == "round":
        x = libdevice.rint(x)
    elif FUNCTION == "square":
        x = x * x
    elif FUNCTION == "cube":
        x = x * x * x
    elif FUNCTION == "isnan":
        x = tl.where(x == x, 0.0, 1.0)
    elif FUNCTION == "not":
        x = tl.where(x == 0, 1.0, 0.0)
    else:
        tl.static_assert(FUNCTION == "identity", "unknown function")
    return x


@triton.jit
def binary(x: tl.tensor, y: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "add":
        x = x + y
    elif FUNCTION == "sub":
        x = x - y
    elif FUNCTION == "mul":
        x = x * y
    elif FUNCTION == "div":
        x = tl.div_rn(x, y)
    elif FUNCTION == "pow":
        x = libdevice.pow(x, y)
    elif FUNCTION == "max":
        x = tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)
    elif FUNCTION == "min":
        x = tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)
    elif FUNCTION == "less":
        x = tl.where(x < y, 1.0, 0.0)
    elif FUNCTION == "less_equal":
        x = tl.where(x <= y, 1.0, 0.0)
    elif FUNCTION == "equal":
        x = tl.where(x == y, 1.0, 0.0)
    elif FUNCTION == "and":
        x = tl.where((x == 0) | (y == 0), 0.0, 1.0)
    else:
        tl.static_assert(FUNCTION == "or", "unknown function")
        x = tl.where((x == 0) & (y == 0), 0.0, 1.0)
    return x

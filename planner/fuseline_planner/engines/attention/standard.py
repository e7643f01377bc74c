"""ONNX's own Attention operator."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fuseline_kernels.extents import Extent, exact_div
from fuseline_planner.engines.attention.block import Block
from fuseline_planner.graph import masks
from fuseline_planner.graph.masks import Visibility
from fuseline_planner.graph.values import FLOATS, Derived, Operation, Value
from fuseline_planner.partition.claims import fixed, require

# Attributes that the kernels lack, with the values that turn them off.
OFF = {"softcap": 0, "left_window_size": -1, "right_window_size": -1}
MISFIT = "the shapes of its inputs do not match each other"


def _by_head(operation: Operation, value: Value, attribute: str) -> Value:
    """As (batch, heads, length, head size)."""
    if len(value.shape) == 4:
        return value
    heads = operation.attributes.get(attribute, 0)
    shape = (*value.shape[:2], heads, require(exact_div(value.shape[-1], heads), operation, MISFIT))
    split = require(value.reshaped(shape), operation, MISFIT)
    return split.transposed([0, 2, 1, 3])


def _appended(operation: Operation, past: Value, given: Value, new: Value) -> Value:
    """The cache with the new keys or values after it; `new` is `given` by head."""
    batch, heads, length, size = new.shape
    if given is not new:
        target = np.array([0, 0, fixed(heads, operation, "the number of heads"), -1])
        split = given.derive("Reshape", target, shape=(batch, length, heads, size))
        new = split.transposed([0, 2, 1, 3])
    return past.derive("Concat", new, shape=(batch, heads, past.shape[2] + length, size), axis=2)


def _hiding_at_lowest(operation: Operation, mask: Value) -> Value | Visibility:
    """ORT takes the lowest float for -inf, so that a row of them gives zeros, not the mean."""
    lowest = np.nextafter(np.array(-np.inf, mask.dtype), np.array(0, mask.dtype))
    if found := masks.additive(mask):
        return replace(found, fill=-math.inf) if found.fill <= float(lowest) else found
    hidden = mask.root.derive("Equal", np.asarray(lowest))
    bias = replace(hidden, dtype=mask.dtype).derive(
        "Where", np.array(-np.inf, mask.dtype), mask.root
    )
    return require(mask.rebased(bias), operation, MISFIT)


def _masks(
    operation: Operation, mask: Value | None, shape: tuple[Extent, ...], past: Extent
) -> list[Value | Visibility]:
    found: list[Value | Visibility] = []
    if mask:
        fits = all(m in (1, n) for m, n in zip(mask.shape[::-1], shape[::-1], strict=False))
        require(
            fits and mask.shape[-1:] == shape[-1:],
            operation,
            "its mask does not have an entry for each key, or does not broadcast to the scores",
        )
        flat = mask.broadcast(shape).reshaped((shape[0] * shape[1], *shape[2:]))
        flat = require(flat, operation, MISFIT)
        if mask.dtype in FLOATS:
            found.append(_hiding_at_lowest(operation, flat))
        else:
            require(mask.dtype == bool, operation, "its mask is neither boolean nor float")
            found.append(require(masks.visibility(flat, True, -math.inf, False), operation, MISFIT))
    if operation.attributes.get("is_causal"):
        found.append(Visibility(None, past, -math.inf))
    return found


def read(operation: Operation) -> Block:
    given: dict[int, Value | None] = operation.attributes["operands"]
    node = operation.nodes[0]
    for name, off in OFF.items():
        require(
            operation.attributes.get(name, off) == off, operation, f"no kernel supports its {name}"
        )
    require(given.get(6) is None, operation, "no kernel supports its nonpad_kv_seqlen")
    require(
        not any(v.name for v in node.outputs[3:]),
        operation,
        "its attention scores are needed outside it",
    )

    q = _by_head(operation, operation.inputs[0], "q_num_heads")
    cache = [_by_head(operation, value, "kv_num_heads") for value in operation.inputs[1:3]]
    rewrites: dict[ir.Value, Derived] = {}
    new_keys = cache[0].shape[2]
    for place, new in enumerate(list(cache)):
        past, present = given.get(4 + place), node.outputs[1 + place : 2 + place]
        require(
            bool(past) or not any(v.name for v in present),
            operation,
            "it outputs a key-value cache, but takes none as input",
        )
        if past:
            cache[place] = _appended(operation, past, operation.inputs[1 + place], new)
            recipe = cache[place].source
            assert isinstance(recipe, Derived)
            rewrites |= {value: Derived("Identity", (recipe,)) for value in present if value.name}

    batch, heads, queries, head_size = q.shape
    _, groups, keys, value_size = cache[1].shape
    repeats = require(exact_div(heads, groups), operation, MISFIT)
    require(cache[0].shape == (batch, groups, keys, head_size), operation, MISFIT)

    def flat(value: Value, copies: Extent = 1) -> Value:
        outer, matrix = value.shape[0] * value.shape[1], value.shape[2:]
        grouped = require(value.reshaped((outer, 1, *matrix)), operation, MISFIT)
        spread = grouped.broadcast((outer, copies, *matrix)).reshaped((batch * heads, *matrix))
        return require(spread, operation, MISFIT)

    by_head = (batch, queries, heads, value_size)
    out = operation.result
    if len(out.shape) == 3:
        out = require(out.reshaped(by_head), operation, MISFIT).transposed([0, 2, 1, 3])
    default_scale = fixed(head_size, operation, "the head size") ** -0.5
    return Block(
        [operation],
        flat(q),
        flat(cache[0], repeats),
        flat(cache[1], repeats),
        flat(out),
        operation.attributes.get("scale") or default_scale,
        _masks(operation, given.get(3), (batch, heads, queries, keys), keys - new_keys),
        zeroes_nan=given.get(3) is not None,
        rewrites=rewrites,
    )

"""Stores an embedding table in 8 bits where a product, such as a decoder's head, shares it.

Under `precision: int8` that product is quantised, and the lookup would keep its floats in memory.

    Gather(table, ids)  ->  Cast(Gather(integers, ids)) * Gather(scales, ids)
"""

import numpy as np
import onnx_ir as ir

from fuseline_kernels.tensors import Array
from fuseline_planner.rewriting.names import Names
from fuseline_planner.rewriting.origins import mark_added
from fuseline_planner.rewriting.quantised.patterns import constant, maker
from fuseline_planner.rewriting.widening import HALVES

_ROUNDED = "fuseline.rounded_tables"
_FLOAT = ir.DataType.FLOAT
_ROWS_AT_A_TIME = 4096


def tied_tables(model: ir.Model) -> list[ir.Value]:
    """Some exporters write the product's weights out again, so equal numbers count as tied."""
    products = (node for node in model.graph if node.op_type in ("MatMul", "Gemm"))
    weights = [weight for node in products if (weight := _stored(node.inputs[1])) is not None]
    return [
        table
        for table in model.graph.initializers.values()
        if _lookups(table) and any(_is_same(table, weight) for weight in weights)
    ]


def round_tied_tables(model: ir.Model) -> None:
    """Changes the model in place. Each row gets its own scale."""
    names, rounded = Names(model), []
    for table in tied_tables(model):
        tensor = constant(table)
        assert tensor is not None
        integers, scales = _by_row(tensor.numpy())
        if not np.isfinite(scales).all():
            continue
        stored = []
        for kind, array in (("int8", integers), ("scales", scales)):
            name, held = names.new(f"{table.name}/{kind}"), ir.tensor(array)
            stored.append(ir.val(name, held.dtype, array.shape, const_value=held))
            model.graph.register_initializer(stored[-1])
        for lookup in _lookups(table):
            _look_up_integers(lookup, stored[0], stored[1], tensor.dtype, names)
        rounded.append(table.name or "")
    model.meta[_ROUNDED] = rounded


def rounded_tables(model: ir.Model) -> list[str]:
    """The names of those that `round_tied_tables` has rounded."""
    return list(model.meta.get(_ROUNDED, ()))


def _lookups(table: ir.Value) -> list[ir.Node]:
    tensor = constant(table)
    if tensor is None or tensor.dtype not in (_FLOAT, *HALVES) or len(tensor.shape) != 2:
        return []
    return [
        node
        for node, place in table.uses()
        if (node.domain, node.op_type, place) == ("", "Gather", 0)
        and node.attributes.get_int("axis", 0) in (0, -2)
        and node.graph is table.graph
        and not node.outputs[0].is_graph_output()
    ]


def _stored(weight: ir.Value | None) -> Array | None:
    while (node := maker(weight, "Cast", "Identity", "Transpose")) is not None:
        weight = node.inputs[0]
    tensor = constant(weight)
    return tensor.numpy() if tensor is not None and len(tensor.shape) == 2 else None


def _is_same(table: ir.Value, weight: Array) -> bool:
    rows = _stored(table)
    return (
        rows is not None
        and rows.size > 0
        and any(
            np.array_equal(rows[:1], other[:1]) and np.array_equal(rows, other)
            for other in (weight, weight.T)
        )
    )


def _by_row(table: Array) -> tuple[Array, Array]:
    integers, scales = np.empty(table.shape, np.int8), np.empty((len(table), 1), np.float32)
    for start in range(0, len(table), _ROWS_AT_A_TIME):
        part = slice(start, start + _ROWS_AT_A_TIME)
        rows = table[part].astype(np.float32)
        scales[part] = np.abs(rows).max(1, keepdims=True) / 127
        with np.errstate(invalid="ignore"):  # a table that is not finite is left as it is
            integers[part] = np.rint(rows / np.maximum(scales[part], np.finfo(np.float32).tiny))
    return integers, scales


def _look_up_integers(
    lookup: ir.Node, integers: ir.Value, scales: ir.Value, dtype: ir.DataType, names: Names
) -> None:
    rows, added = lookup.outputs[0], []
    readers = list(rows.uses())

    def add(op_type: str, *operands: ir.Value | None, **attributes: int) -> ir.Value:
        name = names.new(f"{lookup.name}/{op_type}")
        added.append(ir.node(op_type, operands, attributes, outputs=[ir.val(name)], name=name))
        mark_added(added[-1])
        return added[-1].outputs[0]

    lookup.replace_input_with(0, integers)
    rows.type = rows.shape = None
    result = add("Mul", add("Cast", rows, to=int(_FLOAT)), add("Gather", scales, lookup.inputs[1]))
    if dtype != _FLOAT:
        result = add("Cast", result, to=int(dtype))
    assert lookup.graph is not None
    lookup.graph.insert_after(lookup, added)
    for node, place in readers:
        node.replace_input_with(place, result)

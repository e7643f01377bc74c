"""Finds the results of a partition that a right kernel may round to another step of a grid.

A sum that is added up in another order differs in its last bits. Where it lies halfway between
two steps of a quantiser, that turns into a whole step.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fuseline_kernels.tensors import Array
from fuseline_planner.lowering.writer import Writer
from fuseline_planner.rewriting.quantised.patterns import VIEWS, constant, is_weight, maker, operand
from fuseline_planner.runtime.sessions import Feeds, Outputs, Session
from fuseline_planner.verification.tolerance import FP32

_STEPS = 128  # from the middle of a grid to its end


def quantisers(model: ir.Model) -> list[ir.Node]:
    """Those that round what the model has computed. An input is the same for both sides."""
    return [
        node
        for node in model.graph
        if node.op_type == "QuantizeLinear"
        and (scale := constant(node.inputs[1])) is not None
        and (scale.size, scale.dtype) == (1, ir.DataType.FLOAT)
        and _is_computed(operand(node))
    ]


def _is_computed(value: ir.Value) -> bool:
    while (view := maker(value, *VIEWS)) is not None:
        value = operand(view)
    return value.producer() is not None and not is_weight(value)


def with_leaning_quantisers(model: ir.Model) -> ir.Model:
    """A copy with one more input, the last: the share of a step that each quantiser first adds."""
    copy = model.clone()
    graph, writer = copy.graph, Writer(ir.convenience.create_value_mapping(copy.graph))
    lean = ir.val(writer.name(), ir.DataType.FLOAT, [])
    graph.inputs.append(lean)
    for node in quantisers(copy):
        amount = writer.apply("Mul", lean, operand(node, 1))
        node.replace_input_with(0, writer.apply("Add", operand(node), amount))
        graph.insert_before(node, writer.nodes)
        writer.nodes.clear()
    return copy


def turned(leaning: Session, feeds: Feeds, ulp: float) -> list[Outputs]:
    """The results with every near tie rounded up, and with every one rounded down.

    A tie is near if the error that a partition is allowed could reach it.
    """
    *names, lean = leaning.input_shapes
    share = _STEPS * max(FP32.of_partition(), ulp / 2)
    given = {name: feeds[name] for name in names}
    return [leaning.run({**given, lean: np.array(way * share, np.float32)}) for way in (1, -1)]


def without_ties(actual: Array, expected: Array, turned: Sequence[Array]) -> Array:
    """The actual result, but with the expected one's elements wherever a near tie reaches."""
    if actual.shape != expected.shape:
        return actual
    is_reached = np.any([other != expected for other in turned], axis=0)
    return np.where(is_reached, expected, actual)

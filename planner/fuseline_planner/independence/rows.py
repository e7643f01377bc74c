"""Shows that each row of the outputs depends on its own row of the inputs alone."""

import onnx_ir as ir

from fuseline_kernels.extents import Extent, Guard, symbol_name, symbols
from fuseline_planner.graph.rules.views import ENDLESS
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.values import Value
from fuseline_planner.independence.strides import dense_stride
from fuseline_planner.independence.tracking import AxisTracker, NotIndependent, spelled


class RowTracker(AxisTracker):
    noun = "the batch's rows"
    outermost = True
    may_count = False


def required_inputs(graph: SemanticGraph) -> dict[str, Value]:
    given = (value for value in graph.model.graph.inputs if not value.is_initializer())
    return {value.name or "": graph.values[value] for value in given}


def independent_rows(graph: SemanticGraph) -> RowTracker:
    """Raises `NotIndependent`, with the reason, where that can't be shown."""
    inputs = required_inputs(graph)
    batch = _batch_axis(inputs)
    for guard in graph.assumptions:
        if symbols(batch) & symbols(guard.left, guard.right) and _limits(guard, batch):
            raise NotIndependent(f"the model takes only some batch sizes{spelled(guard)}")
    rows = RowTracker(
        graph, batch, {value: dense_stride(value.shape, 0) for value in inputs.values()}
    )
    rows.run()
    for output in graph.model.graph.outputs:
        _check_output(rows, output)
    return rows


def _limits(guard: Guard, batch: Extent) -> bool:
    """Whether some batch size above 0 could break the guard."""
    if (guard.left, guard.relation) == (batch, "<=") and isinstance(guard.right, int):
        return guard.right < ENDLESS
    return guard != Guard(1, "<=", batch)


def _batch_axis(inputs: dict[str, Value]) -> Extent:
    first: tuple[str, Extent] | None = None
    for name, value in inputs.items():
        if not value.ranked:
            raise NotIndependent(f"the input '{name}' is not a numeric tensor of known rank")
        if not value.shape:
            raise NotIndependent(f"the input '{name}' is a scalar, so it has no batch axis")
        if not symbol_name(extent := value.shape[0]):
            raise NotIndependent(f"the input '{name}' has a fixed batch size of {extent}")
        first = first or (name, extent)
        if extent != first[1]:
            raise NotIndependent(
                f"the inputs '{first[0]}' and '{name}' do not share their first axis"
            )
        if symbols(extent) & symbols(*value.shape[1:]):
            raise NotIndependent(f"the input '{name}' has the batch size along two axes")
    if first is None:
        raise NotIndependent("the model needs no input")
    return first[1]


def _is_zip_map(value: Value) -> bool:
    """Whether it is a list with one map for each row."""
    return value.whole is not None and value.whole.nodes[0].op_type == "ZipMap"


def _check_output(rows: RowTracker, output: ir.Value) -> None:
    value = rows.graph.values[output]
    rows.require_unmixed(value)
    stride = rows.stride_in(value, None)
    if not (isinstance(output.type, ir.TensorType | None) or _is_zip_map(value)):
        raise NotIndependent(
            f"the output '{output.name}' is a sequence or a map, so it has no batch axis"
        )
    if value.shape[:1] != (rows.axis,) or stride != dense_stride(value.shape, 0):
        raise NotIndependent(f"the first axis of the output '{output.name}' is not the batch")

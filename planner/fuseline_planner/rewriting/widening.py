"""Makes an fp16 or bf16 model compute in fp32, for a CPU, which has no narrower arithmetic.

Weights keep their type, behind a Cast that a kernel takes in; so do the inputs and the outputs.
"""

import onnx_ir as ir

from fuseline_planner.rewriting.names import Names
from fuseline_planner.rewriting.origins import mark_added, mark_widened

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_FLOAT = ir.DataType.FLOAT
_PRODUCTS = ("Conv", "Gemm", "MatMul")
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def can_widen(model: ir.Model) -> bool:
    """Whether it computes in half precision, and in no way that a Cast can't stand in for."""
    graphs = list(model.graphs())
    ports = [value for graph in graphs for value in (*graph.inputs, *graph.outputs)]
    held = any(v.dtype in HALVES and not isinstance(v.type, ir.TensorType) for v in ports)
    if held or model.functions or any(n.op_type == "BitCast" for n in model.graph.all_nodes()):
        return False
    weights = (value for graph in graphs for value in graph.initializers.values())
    computed_with = [*model.graph.inputs, *(w for w in weights if not _is_only_cast(w))]
    is_stored_narrow = any(value.dtype in HALVES for value in computed_with)
    return is_stored_narrow or any(map(_narrows_for_a_product, model.graph.all_nodes()))


def widen(model: ir.Model) -> None:
    """Changes the model in place. Requires `can_widen`."""
    names, main = Names(model), model.graph
    narrow_outputs = {value: value.dtype for value in main.outputs if value.dtype in HALVES}
    for node in main.all_nodes():
        _widen_attributes(node)
    for body in main.subgraphs():
        _cast_constant_outputs(body, names)
    for graph in list(model.graphs()):
        given = [*graph.initializers.values(), *(graph.inputs if graph is main else ())]
        for value in dict.fromkeys(given):
            if value.dtype in HALVES:
                _widen_readers(value, graph, names)
    for body in main.subgraphs():
        for value in (*body.inputs, *body.outputs):
            if value.dtype in HALVES:
                value.type = ir.TensorType(_FLOAT)
    for value, dtype in narrow_outputs.items():
        if dtype and value.producer() is not None:
            _narrow_output(value, dtype, main, names)


def _narrows_for_a_product(node: ir.Node) -> bool:
    """As in a model that was exported under torch.autocast, whose inputs and weights are fp32."""
    narrows = node.op_type == "Cast" and node.attributes.get_int("to") in HALVES
    return narrows and any(reader.op_type in _PRODUCTS for reader, _ in node.outputs[0].uses())


def _is_only_cast(value: ir.Value) -> bool:
    return all(node.op_type == "Cast" for node, _ in value.uses())


def _is_cast_back(value: ir.Value) -> bool:
    widened = (node.attributes.get_int("to") == _FLOAT for node, _ in value.uses())
    return not value.is_graph_output() and _is_only_cast(value) and all(widened)


def _widen_attributes(node: ir.Node) -> None:
    if node.op_type == "Cast" and _is_cast_back(node.outputs[0]):
        return  # it rounds on purpose
    for name in _TYPE_ATTRIBUTES:
        given = node.attributes.get(name)
        if given is not None and given.value in HALVES:
            mark_widened(node, ir.DataType(given.value))
            node.attributes[name] = ir.AttrInt64(name, int(_FLOAT))
    is_constant = node.op_type in ("Constant", "ConstantOfShape")
    fill = node.attributes.get_tensor("value") if is_constant else None
    if fill is not None and fill.dtype in HALVES:
        node.attributes["value"] = ir.AttrTensor("value", ir.tensor(fill.numpy().astype("f")))


def _cast_constant_outputs(body: ir.Graph, names: Names) -> None:
    """A body's outputs are widened, also one that is a weight and so has no node."""
    for place, value in enumerate(body.outputs):
        if value.is_initializer() and value.dtype in HALVES:
            body.append(cast := _cast(value, _FLOAT, names))
            body.outputs[place] = cast.outputs[0]
            cast.outputs[0].type = value.type


def _cast(value: ir.Value, to: ir.DataType, names: Names) -> ir.Node:
    name = names.new(f"{value.name}/{to.short_name()}")
    cast = ir.node("Cast", [value], {"to": int(to)}, outputs=[ir.Value(name=name)], name=name)
    mark_added(cast)
    return cast


def _widen_readers(value: ir.Value, graph: ir.Graph, names: Names) -> None:
    """An embedding table is read narrow, and the rows that were picked from it are widened."""
    readers, is_table = [], value.const_value is not None and len(value.const_value.shape) == 2
    for node, place in list(value.uses()):
        rows = node.outputs[0]
        looks_up = is_table and (node.op_type, place) == ("Gather", 0)
        if looks_up and node.graph is not None and not rows.is_graph_output():
            _widen_readers(rows, node.graph, names)
        elif node.op_type != "Cast" or value.const_value is None:
            readers.append((node, place))
    if not readers:
        return
    cast = _cast(value, _FLOAT, names)
    if (producer := value.producer()) is not None:
        graph.insert_after(producer, cast)
    else:
        graph.insert_before(graph[0], cast)
    for node, place in readers:
        node.replace_input_with(place, cast.outputs[0])


def _narrow_output(value: ir.Value, dtype: ir.DataType, graph: ir.Graph, names: Names) -> None:
    graph.append(cast := _cast(value, dtype, names))
    narrow = cast.outputs[0]
    narrow.name, value.name = value.name, names.new(f"{value.name}/wide")
    narrow.type, narrow.shape = value.type, value.shape
    value.type = value.shape = None
    for place, output in enumerate(graph.outputs):
        if output is value:
            graph.outputs[place] = narrow

"""Opens an If whose condition is an input flag, as in optimum's merged decoders.

The model becomes two, one for each value of the flag, and each is planned like any other.
"""

from collections import Counter

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from fuseline_planner.loading.normalise import subgraphs
from fuseline_planner.rewriting.names import Names

_KEEP_TRUTH = frozenset({"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})


def find_flag(model: ir.Model) -> ir.Value | None:
    """The input flag that decides the most nodes; None if an If could not give the outputs."""
    if not all(
        _if_can_give(value, model.opset_imports.get("", 0)) for value in model.graph.outputs
    ):
        return None
    decided = Counter[ir.Value]()
    for node in model.graph:
        if found := _flag_of(node):
            decided[found[0]] += sum(map(len, subgraphs(node)))
    return max(decided, key=decided.__getitem__, default=None)


def branch(model: ir.Model, flag: ir.Value, value: bool) -> ir.Model:
    """A copy that computes what the model does where the flag has this value.

    It lacks the inputs that it does not read: clients fill those with placeholders of any shape.
    """
    copy = model.clone()
    graph, names = copy.graph, Names(copy)
    for node in graph:  # the iteration goes on into the nodes that are put after this one
        if (found := _flag_of(node)) and found[0].name == flag.name:
            _inline(node, "then_branch" if found[1] == value else "else_branch", names)
    RemoveUnusedNodesPass()(copy)
    read = [given for given in graph.inputs if given.uses() or given.is_graph_output()]
    graph.inputs.clear()
    graph.inputs.extend(read)
    for output in graph.outputs:
        if output.producer() is not None:
            output.shape = None  # what is declared may hold for the other branch alone
    return copy


def _if_can_give(output: ir.Value, opset: int) -> bool:
    if output.type is None:  # it holds a map, as ZipMap's result does
        return False
    if isinstance(output.type, ir.OptionalType) or output.dtype == ir.DataType.BFLOAT16:
        return opset >= 16
    return isinstance(output.type, ir.TensorType) or opset >= 13


def _flag_of(node: ir.Node) -> tuple[ir.Value, bool] | None:
    """The input behind an If's condition, and the value for which it takes the first branch."""
    if (node.domain, node.op_type) != ("", "If"):
        return None
    value, takes_first = node.inputs[0], True
    while value is not None and (step := value.producer()) is not None:
        # A cast to a narrower number could turn one that is not 0 into 0.
        narrows = step.op_type == "Cast" and step.attributes.get_int("to") != ir.DataType.BOOL
        if step.domain or narrows or step.op_type not in (*_KEEP_TRUTH, "Not"):
            return None
        value, takes_first = step.inputs[0], takes_first != (step.op_type == "Not")
    if value is None or not value.is_graph_input() or value.is_initializer():
        return None
    single = value.shape is not None and all(extent == 1 for extent in value.shape)
    is_number = isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING
    return (value, takes_first) if single and is_number else None


def _inline(node: ir.Node, attribute: str, names: Names) -> None:
    graph, body = node.graph, node.attributes[attribute].as_graph()
    assert graph is not None
    nodes, constants, given = list(body), list(body.initializers.values()), list(body.outputs)
    body.outputs.clear()
    body.initializers.clear()
    body.remove(nodes)
    for constant in constants:
        graph.register_initializer(constant)
    results: list[ir.Value] = []
    for value in given:
        if value.producer() not in nodes or value in results:
            name = names.new(f"{node.name}/Identity")
            nodes.append(ir.node("Identity", [value], outputs=[ir.Value(name=name)], name=name))
            value = nodes[-1].outputs[0]
        results.append(value)
    for unused in (inner for other in subgraphs(node) for inner in other.all_nodes()):
        for place in range(len(unused.inputs)):
            unused.replace_input_with(place, None)
    ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, node.outputs, results)

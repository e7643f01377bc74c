"""Gives equal models one form, without changing what they compute."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes import common as passes

from fuseline_planner.contract.errors import ModelError


def normalise(model: ir.Model) -> None:
    _name_default_domain(model)
    if model.ir_version < 4:
        _make_initializers_constant(model)

    def shares_opsets(function: ir.Function) -> bool:
        imports = function.opset_imports.items()
        return all(model.opset_imports.get(domain, n) == n for domain, n in imports)

    if model.functions:
        # The inliner would expand the unused ones too.
        passes.RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]
        passes.InlinePass(criteria=shares_opsets)(model)
    _order(model.graph)
    _make_names_unique(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for graph in model.graphs():
        _drop_unused_initializers(graph)
        _drop_annotations(graph)


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for _, attribute in sorted(node.attributes.items()):
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            yield from attribute.as_graphs()


def _name_default_domain(model: ir.Model) -> None:
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))


def _make_initializers_constant(model: ir.Model) -> None:
    """Before IR version 4 every initializer had to be listed as an input, and none could be fed."""
    for graph in model.graphs():
        fed = [value for value in graph.inputs if not value.is_initializer()]
        graph.inputs.clear()
        graph.inputs.extend(fed)
    model.ir_version = 4


def _order(graph: ir.Graph) -> list[ir.Value]:
    """Keep what the outputs need, depth first by operand; return the outer values that it reads."""
    placed: dict[ir.Node, None] = {}
    open_nodes: set[ir.Node] = set()
    captured: dict[ir.Value, None] = {}
    stack: list[tuple[ir.Node | None, Iterator[ir.Value | None]]] = [(None, iter(graph.outputs))]
    while stack:
        consumer, operands = stack[-1]
        for value in filter(None, operands):
            node = value.producer()
            if node is None and not (value.is_graph_input() or value.is_initializer()):
                raise ModelError(f"the model reads '{value.name}', which nothing in it produces")
            if node is None or node.graph is not graph:
                captured[value] = None
            elif node in open_nodes:
                raise ModelError(f"the model has a cycle through '{value.name}'")
            elif node not in placed:
                open_nodes.add(node)
                implicit = [read for body in subgraphs(node) for read in _order(body)]
                stack.append((node, iter([*node.inputs, *implicit])))
                break
        else:
            stack.pop()
            if consumer is not None:
                open_nodes.remove(consumer)
                placed[consumer] = None
    for node in list(graph):
        if node not in placed:
            _disconnect(node)
        graph.remove(node)
    graph.extend(placed)
    return list(captured)


def _disconnect(node: ir.Node) -> None:
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
    for body in subgraphs(node):
        for inner in body:
            _disconnect(inner)


def _make_names_unique(model: ir.Model) -> None:
    def claim(name: str, taken: dict[str, int]) -> str:
        unique = name
        while unique in taken:
            taken[name] += 1
            unique = f"{name}_{taken[name]}"
        taken[unique] = 0
        return unique

    node_names: dict[str, int] = {}
    for node in model.graph.all_nodes():
        node.name = claim(node.name or node.op_type, node_names)

    # The main graph comes first, and its names are unique already, so its ports keep theirs.
    owners: dict[str, ir.Value] = {}
    clashing = []
    for graph in model.graphs():
        produced = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.outputs, *graph.initializers.values(), *produced):
            if value.name and owners.setdefault(value.name, value) is not value:
                clashing.append(value)
    value_names = dict.fromkeys(owners, 0)
    for value in dict.fromkeys(clashing):
        value.name = claim(value.name or "", value_names)


def _drop_unused_initializers(graph: ir.Graph) -> None:
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
            del graph.initializers[name]


def _drop_annotations(graph: ir.Graph) -> None:
    """An upload's `value_info` may be wrong, and its metadata may hold the exporter's paths."""
    for node in graph:
        node.metadata_props.clear()
        node.doc_string = None
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = value.shape = None
    for value in graph.initializers.values():
        if value.const_value is not None and not value.is_graph_input():
            value.type = ir.TensorType(value.const_value.dtype)
            value.shape = ir.Shape(value.const_value.shape.numpy())

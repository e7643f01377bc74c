"""Joins the two planned branches of a model under one If, over one copy of their weights."""

import hashlib

import onnx_ir as ir

from fuseline_planner.loading.weights import INLINE_BYTES
from fuseline_planner.lowering.writer import Writer


def joined(source: ir.Model, flag: ir.Value, if_true: ir.Model, if_false: ir.Model) -> ir.Model:
    """It has the source's inputs and outputs. The two branches are taken apart for it."""
    inputs = {value.name: _port(value) for value in source.graph.inputs}
    outputs = {value.name: _port(value) for value in source.graph.outputs}
    writer = Writer({name or "" for name in (*inputs, *outputs)})
    weights: dict[object, ir.Value] = {}

    def shared(tensor: ir.TensorProtocol) -> ir.Value:
        key = (tensor.dtype, tensor.shape.numpy(), hashlib.sha256(tensor.tobytes()).digest())
        if key not in weights:
            weights[key] = writer.constant(tensor)
        return weights[key]

    passed = outputs.keys() & inputs.keys()  # an input that is an output too skips the If
    computed = [port for name, port in outputs.items() if name not in passed]
    bodies = {}
    for attribute, model in (("then_branch", if_true), ("else_branch", if_false)):
        body = bodies[attribute] = model.graph
        results = {value.name: value for value in body.outputs}
        body.outputs.clear()
        body.outputs.extend(results[port.name] for port in computed)
        outer = {value: inputs[value.name] for value in body.inputs}
        for value in body.initializers.values():
            tensor = value.const_value
            # ONNX Runtime infers shapes from small constants, and only from a body's own.
            is_weight = tensor and not tensor.dtype.is_string() and tensor.nbytes >= INLINE_BYTES
            if tensor and is_weight and value not in outer and not value.is_graph_output():
                outer[value] = shared(tensor)
        _read_from_outside(body, outer)
        _prefix_names(body, f"{attribute}/")

    condition = writer.apply("Cast", inputs[flag.name], to=int(ir.DataType.BOOL))
    writer.node("If", [condition], computed, bodies)
    graph = ir.Graph(
        list(inputs.values()),
        [(outputs | inputs)[value.name] for value in source.graph.outputs],
        nodes=writer.nodes,
        initializers=[*writer.initializers, *(v for v in inputs.values() if v.const_value)],
        opset_imports={**if_true.opset_imports, **if_false.opset_imports},
        name=source.graph.name,
    )
    return ir.Model(graph, ir_version=source.ir_version, functions=list(source.functions.values()))


def _port(value: ir.Value) -> ir.Value:
    default = value.const_value if value.is_graph_input() else None
    return ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=default)


def _read_from_outside(body: ir.Graph, outer: dict[ir.Value, ir.Value]) -> None:
    body.inputs.clear()
    for own, outside in outer.items():
        body.initializers.pop(own.name or "", None)
        own.replace_all_uses_with(outside)


def _prefix_names(body: ir.Graph, prefix: str) -> None:
    """No name in a body may be that of a value outside it."""
    for graph in (body, *body.subgraphs()):
        results = (value for node in graph for value in node.outputs)
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values(), *results)):
            if value.name:
                value.name = prefix + value.name

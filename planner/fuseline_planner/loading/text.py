"""Refuses names that are not UTF-8, which Protocol Buffers silently returns as bytes."""

from collections.abc import Iterator

import onnx

from fuseline_planner.contract.errors import ModelError
from fuseline_planner.loading.walk import all_attributes, all_graphs, all_nodes, all_tensors


def check_text(model: onnx.ModelProto) -> None:
    for name in _names(model):
        if isinstance(name, bytes):
            raise ModelError(f"the name {name[:200]!r} is not UTF-8; the file may be damaged")


def _names(model: onnx.ModelProto) -> Iterator[object]:
    yield from (entry.domain for entry in model.opset_import)
    for graph in all_graphs(model):
        for port in (*graph.input, *graph.output):
            yield port.name
            yield from (axis.dim_param for axis in port.type.tensor_type.shape.dim)
    for node in all_nodes(model):
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
    yield from (attribute.name for attribute in all_attributes(model))
    for tensor in all_tensors(model):
        yield tensor.name
        yield from (entry.value for entry in tensor.external_data)

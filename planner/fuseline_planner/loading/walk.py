"""Finds every graph, node and tensor of a file, wherever it sits.

An attribute's declared type is ignored: what the file holds counts, not what it claims.
"""

from collections.abc import Iterable, Iterator

import onnx


def bodies_in(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested(nodes: Iterable[onnx.NodeProto], depth: int = 0) -> Iterator[tuple[onnx.NodeProto, int]]:
    """The nodes and those of their subgraphs, each with the number of subgraphs around it."""
    for node in nodes:
        yield node, depth
        for body in bodies_in(node.attribute):
            yield from nested(body.node, depth + 1)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    defaults = [body for f in model.functions for body in bodies_in(f.attribute_proto)]
    for owner in (model.graph, *model.functions, *defaults):
        for node, _ in nested(owner.node):
            yield node


def all_attributes(model: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    for function in model.functions:
        yield from function.attribute_proto
    for node in all_nodes(model):
        yield from node.attribute


def all_graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    yield model.graph
    yield from bodies_in(all_attributes(model))


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    sparse: list[onnx.SparseTensorProto] = []
    for graph in all_graphs(model):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for attribute in all_attributes(model):
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors
        if attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
        sparse += attribute.sparse_tensors
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)

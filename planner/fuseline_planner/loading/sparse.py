"""Expands sparse tensors, as ONNX Runtime does when it loads them; onnx-ir can't hold them."""

import math
from pathlib import Path

import numpy as np
import onnx

from fuseline_kernels.tensors import Array
from fuseline_planner.contract.errors import ModelTooLarge, quoted
from fuseline_planner.loading.data_files import span_of
from fuseline_planner.loading.walk import all_attributes, all_graphs, all_nodes


def densify(model: onnx.ModelProto, folder: Path) -> None:
    """Requires that the data files are checked."""
    for graph in list(all_graphs(model)):
        graph.initializer.extend(_dense(sparse, folder) for sparse in graph.sparse_initializer)
        del graph.sparse_initializer[:]
    for attribute in all_attributes(model):
        if attribute.type == onnx.AttributeProto.SPARSE_TENSOR:
            attribute.type = onnx.AttributeProto.TENSOR
            if not attribute.ref_attr_name:
                attribute.t.CopyFrom(_dense(attribute.sparse_tensor, folder))
                attribute.ClearField("sparse_tensor")
    for node in all_nodes(model):
        if node.op_type == "Constant" and [a.name for a in node.attribute] == ["sparse_value"]:
            node.attribute[0].name = "value"


def _dense(sparse: onnx.SparseTensorProto, folder: Path) -> onnx.TensorProto:
    values, indices = _array(sparse.values, folder), _array(sparse.indices, folder)
    if math.prod(sparse.dims) * values.itemsize > onnx.checker.MAXIMUM_PROTOBUF:
        raise ModelTooLarge(
            f"the sparse weight {quoted(sparse.values.name)} expands to more than 2 GiB;"
            " save it dense, in a data file"
        )
    dense = np.zeros(sparse.dims, values.dtype)
    if indices.ndim == 1:
        dense.flat[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _array(tensor: onnx.TensorProto, folder: Path) -> Array:
    if span := span_of(tensor):
        with (folder / span.location).open("rb") as stream:
            stream.seek(span.start)
            content = stream.read(span.end - span.start)
        tensor = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=content)
    return onnx.numpy_helper.to_array(tensor)

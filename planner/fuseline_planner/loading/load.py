"""From an uploaded file to a checked model in normal form."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from fuseline_kernels.operator import DOMAIN
from fuseline_planner.errors import ModelError, UnsupportedModel
from fuseline_planner.loading.normalise import normalise
from fuseline_planner.loading.ports import CONTAINERS, detach_map_types
from fuseline_planner.loading.versions import check_versions
from fuseline_planner.loading.weights import map_weights, save_model

_SPILL_BYTES = 128 << 20


def load_model(path: Path | str) -> ir.Model:
    """Raises a `ModelError` that names the cause. External weights are memory-mapped."""
    proto = _parse(Path(path))
    check_versions(proto)
    try:
        _densify(proto.graph)
        del proto.graph.value_info[:]
        containers = detach_map_types(proto.graph)
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError, IndexError, TypeError) as error:
        raise ModelError(f"the model is malformed: {_root_cause(error)}") from error
    _refuse_our_operators(model)
    model.meta[CONTAINERS] = containers
    map_weights(model, Path(path))
    try:
        normalise(model)
    except (ir.passes.PassError, ir.passes.InvariantError, ValueError, TypeError) as error:
        raise ModelError(f"the model is malformed: {_root_cause(error)}") from error
    return model


def spilled(model: ir.Model, path: Path, scratch: Path) -> ir.Model:
    """The model with its weights mapped from `scratch`, if its own file holds many of them."""
    if path.stat().st_size < _SPILL_BYTES:
        return model
    save_model(model, scratch / "source.onnx")
    mapped = load_model(scratch / "source.onnx")
    mapped.meta[CONTAINERS] = model.meta[CONTAINERS]
    return mapped


def _parse(path: Path) -> onnx.ModelProto:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"can't read the model '{path.name}': {error.strerror}") from error
    if not content:
        raise ModelError("the model file is empty")
    if content.startswith(b"version https://git-lfs"):
        raise ModelError("the file is a Git LFS pointer, not an ONNX model; run `git lfs pull`")
    if content.startswith(b"PK\x03\x04"):
        raise ModelError(
            "the file is a zip archive, such as a PyTorch checkpoint, not an ONNX model; "
            "export it to ONNX first"
        )
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError as error:
        raise ModelError("the file is not an ONNX model, or it is cut short") from error
    if proto.ir_version <= 0 or not proto.HasField("graph"):
        raise ModelError("the file is not an ONNX model: it holds no graph")
    if not proto.graph.output:
        raise ModelError("the model has no outputs")
    return proto


def _refuse_our_operators(model: ir.Model) -> None:
    """Their attributes are machine code and addresses, which only we may write."""
    bodies = (model.graph, *(function.graph for function in model.functions.values()))
    if any(node.domain == DOMAIN for body in bodies for node in body.all_nodes()):
        raise UnsupportedModel(
            f"the model has operators of the domain '{DOMAIN}', so Fuseline has planned it "
            "already; upload its source instead"
        )


def _densify(graph: onnx.GraphProto) -> None:
    """ONNX Runtime expands sparse initializers when it loads them; onnx-ir would drop them."""
    for sparse in graph.sparse_initializer:
        if sparse.values.external_data or sparse.indices.external_data:
            raise UnsupportedModel(f"the sparse weight '{sparse.values.name}' has external data")
        values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        dense = np.zeros(sparse.dims, values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
        graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))
    del graph.sparse_initializer[:]


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).partition("\n")[0][:300]

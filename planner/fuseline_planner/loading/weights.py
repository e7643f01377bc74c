"""Weights on disk: checking and mapping a model's data files, and writing them."""

import mmap
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from fuseline_planner.errors import MissingData, ModelError

_MAPPINGS = "fuseline.mappings"
# Shape inference in ONNX Runtime reads small constants, and only from the model file itself.
_INLINE_BYTES = 1024


def map_weights(model: ir.Model, path: Path) -> None:
    """Map each data file once: onnx-ir would hold a file descriptor open for every tensor."""
    mappings: dict[Path, mmap.mmap] = {}

    def mapped(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        file = _data_file(tensor, path)
        shape, dtype = tensor.shape.numpy(), tensor.dtype
        if tensor.size == 0:
            return ir.Tensor(np.empty(shape, dtype.numpy()), dtype, name=tensor.name)
        if file not in mappings:
            with file.open("rb") as stream:
                mappings[file] = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        data = np.frombuffer(mappings[file], np.uint8, tensor.nbytes, tensor.offset or 0)
        if dtype.bitwidth < 8:
            return ir.PackedTensor(data, dtype, shape=shape, name=tensor.name)
        return ir.Tensor(data.view(dtype.numpy()).reshape(shape), dtype, name=tensor.name)

    _replace_tensors(model, mapped)
    model.meta[_MAPPINGS] = list(mappings.values())


def release_pages(model: ir.Model) -> None:
    """Drop mapped weights from resident memory; they are read again when they are next used."""
    for mapping in model.meta.get(_MAPPINGS, ()):
        mapping.madvise(mmap.MADV_DONTNEED)


def save_model(model: ir.Model, path: Path) -> None:
    """Write the model, with its weights in one file beside it if it has any."""
    path.parent.mkdir(parents=True, exist_ok=True)
    data = path.with_name(path.name + ".data")
    data.unlink(missing_ok=True)  # a session may still have the old file mapped
    tensors = [value for graph in model.graphs() for value in graph.initializers.values()]
    originals = [value.const_value for value in tensors]
    try:
        with data.open("wb") as stream:
            for value, tensor in zip(tensors, originals, strict=True):
                if tensor is None or tensor.dtype.is_string() or tensor.nbytes < _INLINE_BYTES:
                    continue
                # ONNX Runtime maps weights in place, so this is the alignment that kernels see.
                stream.write(bytes(-stream.tell() % 64))
                offset = stream.tell()
                stream.write(tensor.tobytes())
                value.const_value = ir.ExternalTensor(
                    data.name,
                    offset,
                    tensor.nbytes,
                    tensor.dtype,
                    shape=ir.Shape(tensor.shape.numpy()),
                    name=value.name or "",
                )
        ir.save(model, path, format="protobuf")
    finally:
        for value, tensor in zip(tensors, originals, strict=True):
            value.const_value = tensor
    if not data.stat().st_size:
        data.unlink()


def _data_file(tensor: ir.ExternalTensor, model_path: Path) -> Path:
    location = str(tensor.location)
    if not location or "\0" in location:
        raise ModelError(f"the weight '{tensor.name}' is external, but names no data file")
    file = (model_path.parent / location).resolve()
    # The second folder is that of a hub's cache, where the model and its data are both links.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    escapes = Path(location).is_absolute() or ".." in Path(location).parts
    if escapes or not any(map(file.is_relative_to, folders)):
        raise ModelError(
            f"the weight '{tensor.name}' lies in '{location}', outside the model's folder; "
            "save the model with its data files beside it"
        )
    if not file.is_file():
        raise MissingData(f"the data file '{location}' is missing; send it with the model")
    offset = tensor.offset or 0
    if min([offset, *tensor.shape.numpy()]) < 0 or tensor.length not in (None, 0, tensor.nbytes):
        raise ModelError(f"the offset or length of the weight '{tensor.name}' does not fit it")
    if (size := file.stat().st_size) < offset + tensor.nbytes:
        raise MissingData(
            f"the data file '{location}' is cut short: it has {size} bytes, "
            f"and the weight '{tensor.name}' ends at byte {offset + tensor.nbytes}"
        )
    return file


def _graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield from model.graphs()
    for function in model.functions.values():
        yield function.graph
        yield from function.subgraphs()


def _replace_tensors(
    model: ir.Model, replace: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    for graph in _graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = replace(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.is_ref():
                    continue
                if attribute.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, replace(attribute.value))
                elif attribute.type == ir.AttributeType.TENSORS:
                    node.attributes[name] = ir.AttrTensors(name, [*map(replace, attribute.value)])

"""Weights on disk: mapping a model's data files, and writing them."""

import mmap
import resource
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

_Replace = Callable[[ir.TensorProtocol], ir.TensorProtocol]
_Find = Callable[[ir.Value, bytes], ir.ExternalTensor | None]

_MAPPINGS = "fuseline.mappings"
# Shape inference in ONNX Runtime reads small constants, and only from the model file itself.
INLINE_BYTES = 1024


def map_weights(model: ir.Model, folder: Path, sizes: Mapping[str, int]) -> None:
    """Map each checked data file once: onnx-ir would hold a descriptor open for every tensor."""
    # A mapping holds a file descriptor too. If those would run out, read the smallest files.
    spare = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
    contents: dict[str, mmap.mmap | bytes] = {}
    for rank, location in enumerate(sorted(sizes, key=sizes.__getitem__, reverse=True)):
        with (folder / location).open("rb") as stream:
            if rank < spare and sizes[location]:
                contents[location] = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            else:
                contents[location] = stream.read()

    def mapped(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        shape, dtype = tensor.shape.numpy(), tensor.dtype
        if tensor.size == 0:
            return ir.Tensor(np.empty(shape, dtype.numpy()), dtype, name=tensor.name)
        content = contents[str(tensor.location)]
        data = np.frombuffer(content, np.uint8, tensor.nbytes, tensor.offset or 0)
        if dtype.bitwidth < 8:
            return ir.PackedTensor(data, dtype, shape=shape, name=tensor.name)
        return ir.Tensor(data.view(dtype.numpy()).reshape(shape), dtype, name=tensor.name)

    _replace_tensors(model, mapped)
    model.meta[_MAPPINGS] = [file for file in contents.values() if isinstance(file, mmap.mmap)]


def release_pages(model: ir.Model) -> None:
    """Drop mapped weights from resident memory; they are read again when they are next used."""
    for mapping in model.meta.get(_MAPPINGS, ()):
        mapping.madvise(mmap.MADV_DONTNEED)


def save_model(model: ir.Model, path: Path, find: _Find = lambda value, content: None) -> None:
    """Write the model, with its weights in one file beside it if it has any.

    `find` may tell where a weight is stored already.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    data = path.with_name(path.name + ".data")
    data.unlink(missing_ok=True)  # a session may still have the old file mapped
    tensors = [value for graph in model.graphs() for value in graph.initializers.values()]
    originals = [value.const_value for value in tensors]
    try:
        with data.open("wb") as stream:
            for value, tensor in zip(tensors, originals, strict=True):
                if tensor is None or tensor.dtype.is_string() or tensor.nbytes < INLINE_BYTES:
                    continue
                if stored := find(value, content := tensor.tobytes()):
                    value.const_value = stored
                    continue
                # ONNX Runtime maps weights in place, so this is the alignment that kernels see.
                stream.write(bytes(-stream.tell() % 64))
                offset = stream.tell()
                stream.write(content)
                del content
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


def _graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield from model.graphs()
    for function in model.functions.values():
        yield function.graph
        yield from function.subgraphs()


def _replace_tensors(model: ir.Model, replace: _Replace) -> None:
    for function in model.functions.values():
        _replace_in_attributes(function.attributes, replace)
    for graph in _graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = replace(value.const_value)
        for node in graph:
            _replace_in_attributes(node.attributes, replace)


def _replace_in_attributes(attributes: MutableMapping[str, ir.Attr], replace: _Replace) -> None:
    for name, attribute in list(attributes.items()):
        if attribute.is_ref() or attribute.value is None:
            continue
        if attribute.type == ir.AttributeType.TENSOR:
            attributes[name] = ir.AttrTensor(name, replace(attribute.value))
        elif attribute.type == ir.AttributeType.TENSORS:
            attributes[name] = ir.AttrTensors(name, [*map(replace, attribute.value)])

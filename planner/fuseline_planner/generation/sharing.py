"""Saves the step model so that it reads, from the built model's data file, the weights of both."""

import hashlib
from collections.abc import Hashable
from pathlib import Path

import onnx_ir as ir

from fuseline_planner.contract.generation import SharedWeight
from fuseline_planner.loading.weights import save_model


def save_beside(step: ir.Model, path: Path, model: Path) -> tuple[SharedWeight, ...]:
    stored: dict[Hashable, ir.ExternalTensor] = {}
    for value in ir.load(model).graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            stored[_key(tensor, tensor.tobytes())] = tensor
            tensor.release()
    shared = []

    def find(value: ir.Value, content: bytes) -> ir.ExternalTensor | None:
        assert value.const_value is not None
        if (found := stored.get(_key(value.const_value, content))) is None:
            return None
        name, file, shape = value.name or "", str(found.location), found.shape.numpy()
        if found.dtype.bitwidth >= 8:  # each session maps narrower ones for itself
            shared.append(
                SharedWeight(
                    name=name,
                    name_in_model=found.name or "",
                    file=file,
                    offset=found.offset or 0,
                    onnx_type=int(found.dtype),
                    shape=shape,
                    size=found.nbytes,
                )
            )
        return ir.ExternalTensor(
            file, found.offset, found.nbytes, found.dtype, shape=ir.Shape(shape), name=name
        )

    save_model(step, path, find)
    return tuple(shared)


def _key(tensor: ir.TensorProtocol, content: bytes) -> Hashable:
    return tensor.dtype, tensor.shape.numpy(), hashlib.sha256(content).digest()

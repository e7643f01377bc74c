"""Reads a model's signature."""

import onnx
import onnx_ir as ir

from fuseline_planner.contract.errors import ModelError, UnsupportedModel
from fuseline_planner.contract.signature import Datatype, Port, Signature

CONTAINERS = "fuseline.containers"

_DATATYPES: dict[ir.DataType, Datatype] = {
    ir.DataType.BOOL: "BOOL",
    ir.DataType.UINT8: "UINT8",
    ir.DataType.UINT16: "UINT16",
    ir.DataType.UINT32: "UINT32",
    ir.DataType.UINT64: "UINT64",
    ir.DataType.INT8: "INT8",
    ir.DataType.INT16: "INT16",
    ir.DataType.INT32: "INT32",
    ir.DataType.INT64: "INT64",
    ir.DataType.FLOAT16: "FP16",
    ir.DataType.BFLOAT16: "BF16",
    ir.DataType.FLOAT: "FP32",
    ir.DataType.DOUBLE: "FP64",
    ir.DataType.STRING: "BYTES",
}


def signature_of(model: ir.Model) -> Signature:
    containers = model.meta.get(CONTAINERS, {})
    signature = Signature(
        inputs=tuple(_port(value, is_input=True) for value in model.graph.inputs),
        outputs=tuple(
            containers.get(value.name) or _port(value, is_input=False)
            for value in model.graph.outputs
        ),
    )
    datatypes = {port.datatype for port in (*signature.inputs, *signature.outputs)}
    if "BF16" in datatypes and datatypes & {"BYTES", "SEQUENCE", "MAP"}:
        raise UnsupportedModel(
            "ONNX Runtime can't pass bfloat16 tensors in one request with strings, sequences or "
            "maps; cast them to float inside the model"
        )
    return signature


def detach_map_types(graph: onnx.GraphProto) -> dict[str, Port]:
    """Take off the output types that onnx-ir can't hold; ONNX Runtime infers them again."""
    for value in graph.input:
        if _holds_map(value.type):
            raise UnsupportedModel(
                f"the input '{value.name}' is a map, which no request can carry; "
                "export the model with tensor inputs"
            )
    ports = {}
    for value in graph.output:
        if _holds_map(value.type):
            datatype: Datatype = "MAP" if value.type.HasField("map_type") else "SEQUENCE"
            ports[value.name] = Port(name=value.name, datatype=datatype, shape=None)
            value.ClearField("type")
    return ports


def _holds_map(kind: onnx.TypeProto) -> bool:
    if kind.HasField("sequence_type"):
        return _holds_map(kind.sequence_type.elem_type)
    return bool(kind.HasField("map_type"))


def _port(value: ir.Value, *, is_input: bool) -> Port:
    kind = value.type
    optional = is_input and (value.is_initializer() or isinstance(kind, ir.OptionalType))
    if isinstance(kind, ir.OptionalType):
        kind = kind.elem_type
    if kind is None:
        raise ModelError(f"the model declares no type for '{value.name}'")
    if not isinstance(kind, ir.TensorType):
        return Port(name=value.name or "", datatype="SEQUENCE", shape=None, optional=optional)
    if kind.dtype not in _DATATYPES:
        raise UnsupportedModel(
            f"'{value.name}' has the type {kind.dtype.name}, which no request or response can "
            "carry; cast it inside the model"
        )
    shape = None if value.shape is None else tuple(map(_axis, value.shape))
    return Port(
        name=value.name or "", datatype=_DATATYPES[kind.dtype], shape=shape, optional=optional
    )


def _axis(dim: int | ir.SymbolicDim) -> int | str:
    return max(dim, -1) if isinstance(dim, int) else dim.value or -1

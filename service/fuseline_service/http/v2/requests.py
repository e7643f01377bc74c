"""Reading an inference request: a JSON header, then the bytes of its binary tensors."""

import math
from typing import Annotated, Any, NoReturn

import msgspec

from fuseline_service.api.json_limits import parse_within_limits, too_many_elements
from fuseline_service.api.v2.requests import (
    MAX_AXES,
    UNSUPPORTED_IF_SET,
    check_content_type,
    unsupported_parameter,
    wrong_datatype,
)
from fuseline_service.errors import ServiceError
from fuseline_service.settings import Settings
from fuseline_service.tensors.json_codec import decode_tensor
from fuseline_service.tensors.raw_codec import Array, read_tensor

_HEADER_LENGTH = "Inference-Header-Content-Length"
HEADER_LENGTH_KEY = _HEADER_LENGTH.lower().encode()

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _StrictStruct(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _CommonParameters(_StrictStruct):
    """MLServer's clients add these at every level."""

    content_type: str | None = None
    headers: None = None

    def __post_init__(self) -> None:
        check_content_type(self.content_type)


class _InputParameters(_CommonParameters):
    binary_data_size: _Size | None = None


class _Input(_StrictStruct):
    name: str
    shape: Annotated[list[_Size], msgspec.Meta(max_length=MAX_AXES)]
    datatype: str
    data: Any = None
    parameters: _InputParameters | None = None


class OutputParameters(_CommonParameters):
    binary_data: bool | None = None
    classification: _Size | None = None


class _Output(_StrictStruct):
    name: str
    parameters: OutputParameters | None = None


class _Parameters(_CommonParameters):
    binary_data_output: bool | None = None
    timeout: _Size | None = None  # in microseconds
    priority: int | None = None  # ignored, as a config's priority levels are
    sequence_id: int | str | None = None
    sequence_start: bool | None = None
    sequence_end: bool | None = None


class Header(_StrictStruct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: _Parameters | None = None
    model_name: str | None = None  # KServe's SDK sends it, but the path alone names the model


class WireTensor(msgspec.Struct, frozen=True):
    given: _Input
    raw: memoryview | None


class ModelInferRequest(msgspec.Struct, frozen=True):
    id: str | None
    inputs: dict[str, WireTensor]
    outputs: dict[str, OutputParameters]  # if empty, all of them
    binary: bool  # the form of the outputs that don't name one
    timeout_ms: float | None


def parse_request(
    body: memoryview, header_length: str | None, limits: Settings
) -> ModelInferRequest:
    end = len(body) if header_length is None else _header_end(header_length, len(body))
    subject = f"the body, which has no {_HEADER_LENGTH},"
    if header_length is not None:
        subject = f"the header, whose {_HEADER_LENGTH} is {end},"
    given = parse_within_limits(body[:end], subject, limits)
    try:
        header = msgspec.convert(given, Header, strict=False)  # takes 1.0 for a size
    except (msgspec.ValidationError, UnicodeError) as error:
        _refuse(str(error))
    parameters = header.parameters or _Parameters()
    for name in UNSUPPORTED_IF_SET:
        if getattr(parameters, name):
            raise unsupported_parameter(name)
    inputs = {}
    for tensor in header.inputs:
        tensor.datatype = tensor.datatype.upper()
        size, raw = tensor.parameters.binary_data_size if tensor.parameters else None, None
        if (size is None) == (tensor.data is None):
            raise _invalid(f"input {tensor.name[:200]!r} needs one of data and binary_data_size")
        if size is not None:
            if len(raw := body[end : end + size]) < size:
                raise _invalid(
                    f"input {tensor.name[:200]!r} has a binary_data_size of {size}, but only"
                    f" {len(raw)} bytes of the body are left for it"
                )
            end += size
            if tensor.datatype == "BYTES" and math.prod(tensor.shape) > limits.max_elements:
                raise too_many_elements(f"input {tensor.name[:200]!r}", "strings", limits)
        inputs[tensor.name] = WireTensor(tensor, raw)
    if end < len(body):
        raise _invalid(f"the body has {len(body) - end} bytes more than its inputs account for")
    asked = header.outputs or []
    outputs = {output.name: output.parameters or OutputParameters() for output in asked}
    if len(inputs) < len(header.inputs) or len(outputs) < len(asked):
        raise _invalid("the request names an input or an output twice")
    binary, timeout = bool(parameters.binary_data_output), parameters.timeout or 0
    return ModelInferRequest(header.id, inputs, outputs, binary, timeout / 1000 or None)


def decode_input(name: str, tensor: WireTensor, datatype: str) -> Array:
    given, raw = tensor.given, tensor.raw
    if raw is not None and given.datatype == datatype and datatype not in ("SEQUENCE", "MAP"):
        return read_tensor(name, raw, datatype, given.shape)
    if given.datatype != datatype:
        raise wrong_datatype(name, given.datatype, datatype)
    return decode_tensor(name, {"shape": given.shape, "data": given.data}, datatype)


def _header_end(text: str, body_length: int) -> int:
    if not (text.isdecimal() and len(text) < 20 and int(text) <= body_length):
        raise _invalid(f"{_HEADER_LENGTH} is {text[:40]!r}, but the body has {body_length} bytes")
    if int(text) == 0:
        message = f"a raw binary request, with an {_HEADER_LENGTH} of 0, is not supported"
        raise ServiceError("unsupported_feature", f"{message}; send a JSON header first")
    return int(text)


def _refuse(fault: str) -> NoReturn:
    """`fault` is what msgspec found, as in "Object contains unknown field `x` - at `$.y`"."""
    if "unknown field" not in fault or not fault.endswith("parameters`"):
        raise _invalid(f"the request is malformed: {fault[:300]}")
    raise unsupported_parameter(fault.split("`")[1])


def _invalid(message: str) -> ServiceError:
    return ServiceError("invalid_request", message)

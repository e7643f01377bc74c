"""Reads an inference request's message, and writes the response's."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fuseline_service.api.infer import InferRequest, InferResult
from fuseline_service.api.json_limits import too_many_elements
from fuseline_service.api.v2.classification import classify
from fuseline_service.api.v2.requests import (
    MAX_AXES,
    UNSUPPORTED_IF_SET,
    check_content_type,
    parse_version,
    unsupported_parameter,
    wrong_datatype,
)
from fuseline_service.errors import ServiceError
from fuseline_service.protocol.messages import Proto
from fuseline_service.settings import Settings
from fuseline_service.tensors.raw_codec import Array, datatype_of, dtype_of, read_tensor, to_bytes

# The field of `contents` for each datatype, and the type that holds any of its values.
_TYPED = {
    "BOOL": ("bool_contents", np.bool_),
    **{f"INT{bits}": ("int_contents", np.int32) for bits in (8, 16, 32)},
    **{f"UINT{bits}": ("uint_contents", np.uint32) for bits in (8, 16, 32)},
    "INT64": ("int64_contents", np.int64),
    "UINT64": ("uint64_contents", np.uint64),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    "BYTES": ("bytes_contents", np.object_),
}
# These don't change the answer, so they are ignored.
_HARMLESS = (
    "binary_data",
    "binary_data_output",
    "binary_data_size",
    "priority",
    "triton_enable_empty_final_response",
)
_MAX_MESSAGE_BYTES = 2**31 - 2**20  # protobuf's limit, less room for names and shapes


class WireTensor(NamedTuple):
    given: Proto
    shape: list[int]
    raw: bytes | None


def read_request(
    message: Proto, seconds_left: float | None, limits: Settings
) -> tuple[InferRequest[WireTensor], dict[str, int]]:
    """Also gives the outputs that were asked for, each with its number of classes or 0."""
    raws, inputs = iter(message.raw_input_contents), {}
    for given in message.inputs:
        name, shape = given.name, given.shape[: MAX_AXES + 1]
        if len(shape) > MAX_AXES or min(shape, default=0) < 0:
            raise _invalid(f"input {name[:200]!r} has a negative size, or over {MAX_AXES} axes")
        if given.parameters:
            _integer_parameter(given.parameters, None)
        raw = (
            None if given.HasField("contents") and given.contents.ListFields() else next(raws, None)
        )
        if (raw is None or given.datatype == "BYTES") and math.prod(shape) > limits.max_elements:
            raise too_many_elements(f"input {name[:200]!r}", "strings or typed values", limits)
        inputs[name] = WireTensor(given, shape, raw)
    if next(raws, None) is not None:
        raise _invalid("raw_input_contents has more entries than there are inputs without contents")
    outputs = {o.name: _integer_parameter(o.parameters, "classification") for o in message.outputs}
    if len(inputs) < len(message.inputs) or len(outputs) < len(message.outputs):
        raise _invalid("the request names an input or an output twice")
    timeout_ms = _integer_parameter(message.parameters, "timeout") / 1000 or None
    if seconds_left is not None:
        timeout_ms = min(timeout_ms or math.inf, max(round(seconds_left * 1000), 1))
    version = parse_version(message.model_version)
    request = InferRequest(
        message.model_name, version, inputs, _decode, list(outputs), timeout_ms, tensors_only=True
    )
    return request, outputs


def write_response(response: Proto, result: InferResult, asked: Mapping[str, int]) -> None:
    response.model_version, size = str(result.version), 0
    for name in asked or result.outputs.tensors:
        count = asked.get(name)
        array = classify(result, name, count) if count else result.outputs.tensors[name]
        raw = to_bytes(array)
        if (size := size + len(raw)) > _MAX_MESSAGE_BYTES:
            message = "the response is larger than the 2 GiB of a gRPC message; use HTTP"
            raise ServiceError("response_too_large", message)
        response.outputs.add(name=name, datatype=datatype_of(array.dtype), shape=array.shape)
        response.raw_output_contents.append(bytes(raw))


def value_of(parameter: Proto) -> Any:
    choice = parameter.WhichOneof("parameter_choice")
    return getattr(parameter, choice) if choice else None


def _integer_parameter(parameters: Proto, wanted: str | None) -> int:
    """The value of the one parameter that is supported here, or 0. It checks the others."""
    found = 0
    for name in parameters:
        value = value_of(parameters[name])
        if name == wanted:
            if type(found := value) is not int or found < 0:
                raise _invalid(f"the parameter {name!r} must be an integer of 0 or more")
        elif name == "content_type":
            check_content_type(value)
        elif name not in _HARMLESS and (value or name not in UNSUPPORTED_IF_SET):
            raise unsupported_parameter(name)
    return found


def _decode(name: str, tensor: WireTensor, datatype: str) -> Array:
    given, shape, raw = tensor
    if given.datatype.upper() != datatype or datatype in ("SEQUENCE", "MAP"):
        raise wrong_datatype(name, given.datatype, datatype)
    if raw is not None or not (math.prod(shape) or given.contents.ListFields()):
        return read_tensor(name, memoryview(raw or b""), datatype, shape)
    subject = f"input {name!r} is {datatype} of the shape {shape}"
    if datatype not in _TYPED:
        raise _bad_input(f"{subject}, which has no typed contents; use raw_input_contents")
    field, wide = _TYPED[datatype]
    values = getattr(given.contents, field)
    if len(values) != math.prod(shape) or len(given.contents.ListFields()) > 1:
        raise _bad_input(
            f"{subject}, so it needs {math.prod(shape):,} values in contents.{field} and no others,"
            f" or an entry in raw_input_contents; that field has {len(values):,}"
        )
    if datatype == "BYTES":
        try:
            return np.fromiter((text.decode() for text in values), object).reshape(shape)
        except UnicodeDecodeError:
            raise _bad_input(f"{subject}, but a string is not UTF-8, as ONNX requires") from None
    flat: Array = np.asarray(values, wide)
    narrow = flat.astype(dtype_of(datatype), copy=False)
    if narrow.dtype != flat.dtype and (narrow != flat).any():
        raise _bad_input(f"{subject}, which can't hold {flat[narrow != flat][0]}")
    return narrow.reshape(shape)


def _invalid(message: str) -> ServiceError:
    return ServiceError("invalid_request", message)


def _bad_input(message: str) -> ServiceError:
    return ServiceError("invalid_input", message)

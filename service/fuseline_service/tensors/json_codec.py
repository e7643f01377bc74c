"""Tensors in JSON. A value is taken only if its type holds it, never wrapped or truncated."""

import json
import math
from itertools import chain
from typing import Any

import numpy as np
import orjson

from fuseline_service.errors import ServiceError
from fuseline_service.tensors.raw_codec import Array, datatype_of, dtype_of

_MAX_RANK = 32
_NON_FINITE = ("NaN", "Infinity", "-Infinity")
_EXACT_IN_A_DOUBLE = 2**53


def parse_json(text: bytes | memoryview, subject: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    # The slower parser also reads NaN, Infinity, byte-order marks and UTF-16.
    try:
        return json.loads(bytes(text), parse_float=_finite)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ServiceError("invalid_request", f"{subject} is not valid JSON: {cause}") from None


def decode_tensor(name: str, given: Any, datatype: str) -> Array:
    """Read a nested list, a bare value, or {"shape": [...], "data": [...]}."""
    if datatype in ("SEQUENCE", "MAP"):
        raise _invalid(name, f"is a {datatype}, and only tensors can be sent")
    if isinstance(given, dict) and str(given.get("datatype", datatype)).upper() != datatype:
        raise _invalid(name, f"is {datatype} in the model, not {_shown(given['datatype'])}")
    shape, values = _shape_and_values(name, given)
    try:
        return _reshape(name, _convert(values, dtype_of(datatype)), shape)
    except _Misfit as misfit:
        raise _invalid(name, f"is {datatype}, which can't hold {misfit}") from None


def untyped_tensor(name: str, given: Any) -> Array:
    """As `decode_tensor`, where the model's type is not known yet."""
    shape, values = _shape_and_values(name, given)
    kinds = set(map(type, values))
    if str in kinds:
        datatype = "BYTES"
    elif kinds == {int}:
        datatype = "INT64" if max(values) < 2**63 else "UINT64"
    else:
        datatype = "BOOL" if bool in kinds else "FP64"
    return decode_tensor(name, {"shape": list(shape), "data": values}, datatype)


def encode_tensor(array: Array) -> dict[str, Any]:
    """For `orjson.dumps`. Each number has the fewest digits that give its bits back."""
    datatype, flat = datatype_of(array.dtype), array.ravel()
    if datatype == "BYTES":
        return {"datatype": datatype, "shape": array.shape, "data": flat.tolist()}
    if datatype in ("FP16", "BF16"):
        flat = flat.astype(np.float32)
    text = orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY)
    if flat.dtype.kind == "f" and not np.isfinite(flat).all():
        # orjson writes each of these as null, which would lose the difference between them.
        words = (json.dumps(value).encode() for value in flat[~np.isfinite(flat)].tolist())
        text = text.replace(b"null", b"%b") % tuple(words)
    return {"datatype": datatype, "shape": array.shape, "data": orjson.Fragment(text)}


class _Misfit(Exception):
    def __init__(self, value: object, remedy: str = "") -> None:
        super().__init__(_shown(value) + remedy)


def _shape_and_values(name: str, given: Any) -> tuple[tuple[int, ...], list[Any]]:
    if not isinstance(given, dict):
        return _flatten(name, given)
    if not {"shape", "data"} <= given.keys() <= {"shape", "data", "datatype"}:
        raise _invalid(
            name,
            f"has the keys {_shown(list(given))}; send a nested list, or an object with"
            ' "shape", "data" and perhaps "datatype"',
        )
    try:
        if not isinstance(given["shape"], list):
            raise _Misfit(given["shape"])
        shape = tuple(_convert(given["shape"], dtype_of("UINT64")).tolist())
    except _Misfit:
        raise _invalid(
            name, f"has the shape {_shown(given['shape'])}, which is not a list of sizes"
        ) from None
    nested, values = _flatten(name, given["data"])
    if len(values) != math.prod(shape[: _MAX_RANK + 1]) or (len(nested) > 1 and nested != shape):
        found = f"the shape {list(nested)}" if len(nested) > 1 else f"{len(values)} values"
        raise _invalid(name, f"has the shape {_shown(shape)}, but its data has {found}")
    return shape, values


def _flatten(name: str, given: Any) -> tuple[tuple[int, ...], list[Any]]:
    shape: list[int] = []
    level = [given]
    while level and isinstance(level[0], list):
        if set(map(type, level)) != {list} or len(set(map(len, level))) > 1:
            raise _invalid(
                name, f"is ragged: its lists differ in length along axis {len(shape)}; pad them"
            )
        shape.append(len(level[0]))
        level = level[0] if len(level) == 1 else list(chain.from_iterable(level))
    return tuple(shape), level


def _reshape(name: str, flat: Array, shape: tuple[int, ...]) -> Array:
    try:
        if len(shape) <= _MAX_RANK:
            return flat.reshape(shape)
    except ValueError:  # an empty tensor with other axes that are too long
        pass
    raise _invalid(name, f"has the shape {_shown(shape)}, which is too large")


def _convert(values: list[Any], dtype: np.dtype[Any]) -> Array:
    # The set of types is quick to find, and mostly spares a look at each value.
    kinds = set(map(type, values))
    if list in kinds:
        raise _Misfit(next(v for v in values if type(v) is list), "; the lists are ragged")
    if dtype.kind == "O":
        return np.fromiter(map(_text, values), object, len(values))
    if dtype.kind == "b":
        return np.array(values if kinds <= {bool} else list(map(_truth, values)), dtype)
    if dtype.kind in "iu":
        return _integers(values if kinds <= {int} else list(map(_whole, values)), dtype)
    return _floats(values if kinds <= {int, float} else list(map(_real, values)), dtype)


def _integers(values: list[int], dtype: np.dtype[Any]) -> Array:
    try:
        return np.array(values, dtype)
    except OverflowError:
        span = np.iinfo(dtype)
        outside = next(value for value in values if not span.min <= value <= span.max)
        raise _Misfit(outside, f"; its range is {span.min} to {span.max}") from None


def _floats(values: list[float], dtype: np.dtype[Any]) -> Array:
    try:
        wide = np.array(values, np.float64)
    except OverflowError:
        raise _Misfit(max((v for v in values if type(v) is int), key=abs)) from None
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = wide.astype(dtype, copy=False)
        overflowed = np.isinf(narrow) & np.isfinite(wide)
    if overflowed.any():
        raise _Misfit(values[overflowed.argmax()])
    return narrow


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise _Misfit(value, "; send strings")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise _Misfit(value, "; it is not valid Unicode") from None
    return value


def _truth(value: object) -> bool:
    if value not in (0, 1):
        raise _Misfit(value, "; send true, false, 1 or 0")
    return bool(value)


def _whole(value: object) -> int:
    if type(value) is int:
        return value
    if not (type(value) is float and value.is_integer()):
        raise _Misfit(value)
    if abs(value) >= _EXACT_IN_A_DOUBLE:
        raise _Misfit(value, " exactly; write large integers in full, with no point or exponent")
    return int(value)


def _real(value: Any) -> Any:
    if type(value) in (int, float):
        return value
    # Encoders that keep to the JSON standard can only send these as strings.
    if value not in _NON_FINITE:
        raise _Misfit(value)
    return float(value)


def _finite(literal: str) -> float:
    if math.isinf(value := float(literal)):
        raise ValueError(f"the number {literal[:40]} is too large")
    return value


def _shown(value: object) -> str:
    try:
        text = json.dumps(value)
    except RecursionError:
        return "a deeply nested value"
    return text if len(text) <= 60 else f"{text[:57]}..."


def _invalid(name: str, fault: str) -> ServiceError:
    return ServiceError("invalid_input", f"input {name!r} {fault}")

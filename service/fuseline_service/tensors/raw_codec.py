"""Tensors as raw little-endian bytes, in the Open Inference Protocol's layout."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any, TypeAlias

import msgspec
import numpy as np
import numpy.typing as npt

from fuseline_service.errors import ServiceError

Array: TypeAlias = npt.NDArray[Any]

_NUMPY_NAMES = {
    "BOOL": "bool",
    **{f"INT{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "BYTES": "object",  # of str
}
_LENGTH = struct.Struct("<I")
_FEW = 1024  # elements, which are quicker to copy than to view as bytes


class TensorHeader(msgspec.Struct, array_like=True, frozen=True):
    name: str
    datatype: str
    shape: tuple[int, ...]


@cache
def dtype_of(datatype: str) -> np.dtype[Any]:
    if datatype == "BF16":
        # This teaches NumPy the name. It is late, because it would double a worker's start.
        import ml_dtypes  # noqa: F401
    return np.dtype(_NUMPY_NAMES[datatype])


@cache
def datatype_of(dtype: np.dtype[Any]) -> str:
    return {name: datatype for datatype, name in _NUMPY_NAMES.items()}[dtype.name]


def pack(tensors: Mapping[str, Array]) -> tuple[list[TensorHeader], list[memoryview]]:
    headers = [TensorHeader(name, datatype_of(x.dtype), x.shape) for name, x in tensors.items()]
    return headers, list(map(to_bytes, tensors.values()))


def unpack(headers: Sequence[TensorHeader], buffers: Sequence[memoryview]) -> dict[str, Array]:
    """Numeric tensors share their buffers' memory."""
    tensors = {}
    for header, buffer in zip(headers, buffers, strict=True):
        if header.datatype == "BYTES":
            tensors[header.name] = np.fromiter(_strings(buffer), object).reshape(header.shape)
        else:
            tensors[header.name] = np.ndarray(header.shape, dtype_of(header.datatype), buffer)
    return tensors


def to_bytes(array: Array) -> memoryview:
    if not array.dtype.hasobject:
        return memoryview(array.tobytes()) if array.size < _FEW else array.ravel().view("B").data
    encoded = (text.encode() for text in array.flat)
    return memoryview(b"".join(_LENGTH.pack(len(text)) + text for text in encoded))


def read_tensor(name: str, raw: memoryview, datatype: str, shape: Sequence[int]) -> Array:
    """As `unpack`, for bytes from a client, which may be anything."""
    count, dtype = math.prod(shape), dtype_of(datatype)
    try:
        if datatype == "BYTES":
            flat = np.fromiter(islice(strings := _strings(raw), min(count, len(raw))), object)
            if len(flat) < count or next(strings, None) is not None:
                found = len(flat) if len(flat) < count else "more"
                raise ValueError(f"its binary data holds {found} strings")
        elif len(raw) != count * dtype.itemsize:
            raise ValueError(f"its binary data has {len(raw)} bytes, not {count * dtype.itemsize}")
        else:
            flat = np.frombuffer(raw, dtype)
        if datatype == "BOOL" and flat.view(np.uint8).max(initial=0) > 1:
            raise ValueError("its binary data has a byte that is neither 0 nor 1")
        return flat.reshape(shape)
    except UnicodeDecodeError:
        fault = "one of its strings is not UTF-8, as ONNX requires; send other bytes as UINT8"
    except ValueError as error:
        fault = str(error)
    message = f"input {name!r} is {datatype} of the shape {list(shape)}, but {fault}"
    raise ServiceError("invalid_input", message)


def _strings(buffer: memoryview) -> Iterator[str]:
    end = 0
    while end < len(buffer):
        if (start := end + _LENGTH.size) > len(buffer):
            raise ValueError("its binary data ends inside the 4-byte length of a string")
        if (end := start + _LENGTH.unpack_from(buffer, end)[0]) > len(buffer):
            raise ValueError(f"a string of {end - start} bytes runs past the end of its data")
        yield str(buffer[start:end], "utf-8")

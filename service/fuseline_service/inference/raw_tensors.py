"""Tensors as raw little-endian bytes, in the Open Inference Protocol's layout."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import msgspec
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),  # of str
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}

_LENGTH = struct.Struct("<I")


class Layout(msgspec.Struct, array_like=True, frozen=True):
    name: str
    datatype: str
    shape: tuple[int, ...]


def pack(tensors: Mapping[str, Array]) -> tuple[list[Layout], list[memoryview]]:
    layouts = [Layout(name, DATATYPES[array.dtype], array.shape) for name, array in tensors.items()]
    return layouts, [_to_bytes(array) for array in tensors.values()]


def unpack(layouts: Sequence[Layout], buffers: Sequence[memoryview]) -> dict[str, Array]:
    """Numeric tensors share their buffers' memory."""
    tensors = {}
    for layout, buffer in zip(layouts, buffers, strict=True):
        if layout.datatype == "BYTES":
            flat = np.fromiter(_strings(buffer), object)
        else:
            flat = np.frombuffer(buffer, DTYPES[layout.datatype])
        tensors[layout.name] = flat.reshape(layout.shape)
    return tensors


def _to_bytes(array: Array) -> memoryview:
    if array.dtype != object:
        return array.ravel().view(np.uint8).data
    encoded = (text.encode() for text in array.flat)
    return memoryview(b"".join(_LENGTH.pack(len(text)) + text for text in encoded))


def _strings(buffer: memoryview) -> Iterator[str]:
    end = 0
    while end < len(buffer):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(buffer, end)[0]
        yield str(buffer[start:end], "utf-8")

"""ONNX Runtime's own tensors: to and from NumPy, and those that stay loaded between runs."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from fuseline_kernels.tensors import Array, DType
from fuseline_planner.runtime.card import Card
from fuseline_planner.runtime.failures import translate
from fuseline_planner.runtime.library import load_cuda_libraries, ort

Held: TypeAlias = Mapping[str, Any]  # tensors from `hold`, which stay where a session reads them

BFLOAT16 = 16  # its number in ONNX
# The types of tensor that can be bound to memory on a card, with NumPy's names for them.
NUMERIC = {
    **{f"tensor({sign}int{n})": f"{sign}int{n}" for sign in ("", "u") for n in (8, 16, 32, 64)},
    **{f"tensor({name})": name for name in ("bool", "float16", "bfloat16")},
    "tensor(float)": "float32",
    "tensor(double)": "float64",
}
_FLOAT_TYPES = {"float32": 1, "float16": 10, "bfloat16": BFLOAT16}


def dtype_named(name: str) -> DType:
    if name == "bfloat16":
        # It teaches NumPy the name. It is imported late, since most workers never need it.
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def dtype_of(value: Any) -> DType:
    return dtype_named(NUMERIC[value.data_type()])


def to_ort(array: Array) -> Any:
    dense = np.require(array, requirements="C")
    if dense.dtype.name == "bfloat16":
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(dense.view(np.uint16), BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(dense)


def from_ort(value: Any) -> Any:
    if value.element_type() != BFLOAT16:
        return value.numpy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, dtype_named("bfloat16")).reshape(value.shape())


def hold(content: Array, onnx_type: int, shape: Sequence[int], card: int | None) -> Any:
    """A tensor of these bytes: a copy on that card, or with no card a view of them."""
    if card is None:
        items = content.view(f"u{content.size // math.prod(shape)}").reshape(shape)
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(items, onnx_type)
    value = _allocate(onnx_type, shape, card)
    Card(card).upload(value.data_ptr(), content)
    return ort.OrtValue.from_dlpack(value)  # a view, since a shared weight must not own its memory


def held_zeros(dtype: DType, shape: Sequence[int], card: int | None) -> Any:
    """The zeros are written now, so that the tensor takes all of its memory at once."""
    onnx_type, size = _FLOAT_TYPES[dtype.name], math.prod(shape) * dtype.itemsize
    if card is None:
        return hold(np.full(size, 0, np.uint8), onnx_type, shape, None)
    value = _allocate(onnx_type, shape, card)
    Card(card).fill(value.data_ptr(), size, 0)
    return value


def _allocate(onnx_type: int, shape: Sequence[int], card: int) -> Any:
    load_cuda_libraries()
    try:
        return ort.OrtValue.ortvalue_from_shape_and_type(list(shape), onnx_type, "cuda", card)
    except Exception as error:
        raise translate(error, Path("/")) from error

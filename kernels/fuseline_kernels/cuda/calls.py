"""A call of a Triton kernel, from which both its specialization and its launch follow."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from fuseline_kernels.cuda import limits
from fuseline_kernels.cuda.specialization import Box, Cubin, Specialization
from fuseline_kernels.extents import Extent, Guard, Shape, never_negative, terms
from fuseline_kernels.program import Argument, DeviceCode, Launch, Nonce, Pointer, TensorMap
from fuseline_kernels.tensors import DType

_VECTOR_BYTES = 16

ELEMENTS = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "bool": "u8",
    "uint8": "u8",
    "int8": "i8",
    "int32": "i32",
    "int64": "i64",
}
# CUtensorMapDataType, by the names of `ELEMENTS`.
_MAP_TYPES = {"u8": 0, "i8": 0, "i32": 3, "i64": 5, "fp16": 6, "fp32": 7, "bf16": 9, "tf32": 11}


def multiple(extent: Extent) -> int:
    """The largest power of two, up to 16, that divides the extent whatever the sizes are."""
    return math.gcd(_VECTOR_BYTES, *(factor for _, factor in terms(extent)))


def aligned(dtype: DType, *extents: Extent) -> bool:
    """Whether each of these numbers of elements is a whole number of vectors."""
    return all(multiple(extent * dtype.itemsize) == _VECTOR_BYTES for extent in extents)


@dataclass(frozen=True)
class Address:
    pointer: Pointer
    dtype: DType


@dataclass(frozen=True)
class Count:
    """A 32-bit parameter; the program guards its range."""

    value: Extent
    aligned: bool = False  # tell the compiler what divides it, at the price of sharing less code


@dataclass(frozen=True)
class Offset:
    """A 64-bit parameter."""

    value: Extent


@dataclass(frozen=True)
class Real:
    value: float


@dataclass(frozen=True)
class Descriptor:
    """A tensor that the kernel loads or stores by TMA, a block at a time, with zeros around it."""

    start: Address
    shape: Shape
    strides: Shape  # in elements
    block: tuple[int, ...]
    rounds: bool = False  # fp32 is rounded to the nearest TF32 as it is loaded

    @property
    def encodable(self) -> bool:
        """Whether TMA can follow the strides, whatever the sizes are."""
        *outer, inner = self.strides
        forward = all(stride != 0 and never_negative(stride) for stride in outer)
        starts_aligned = multiple(self.start.pointer.offset) == _VECTOR_BYTES
        return inner == 1 and forward and starts_aligned and aligned(self.start.dtype, *outer)

    def tensor_map(self, box: Box) -> TensorMap:
        dtype = self.start.dtype
        return TensorMap(
            self.start.pointer,
            _MAP_TYPES["tf32" if self.rounds else ELEMENTS[dtype.name]],
            box.swizzle,
            self.shape[::-1],
            (0, *(stride * dtype.itemsize for stride in reversed(self.strides[:-1]))),
            box.shape[::-1],
        )


LaunchArgument: TypeAlias = Address | Count | Offset | Real | Descriptor | Nonce
# Plain values are compiled in. A mapping reaches the kernel as a named tuple.
TritonArgument: TypeAlias = (
    "LaunchArgument | int | float | str | tuple[TritonArgument, ...]"
    " | Mapping[str, TritonArgument] | None"
)


def count(extent: Extent) -> TritonArgument:
    """A compile-time constant if the extent is known, and otherwise a 32-bit parameter."""
    if isinstance(extent, int) and abs(extent) <= limits.COUNT:
        return extent
    return Count(extent, aligned=True)


def offset(extent: Extent) -> TritonArgument:
    """A compile-time constant if the extent is known, and otherwise a 64-bit parameter."""
    if isinstance(extent, int) and abs(extent) <= limits.COUNT:
        return extent
    return Offset(extent)


def _declared(value: LaunchArgument) -> tuple[str, int]:
    """The parameter's type, and what the compiler is told divides it."""
    match value:
        case Address(pointer, dtype):
            return "*" + ELEMENTS[dtype.name], multiple(pointer.offset)
        case Count(extent):
            return "i32", multiple(extent) if value.aligned else 1
        case Offset(extent):
            return "i64", multiple(extent)
        case Real():
            return "fp32", 1
        case Nonce():
            return "i64", 1
        case Descriptor(start, block=block):
            return f"tensordesc<{ELEMENTS[start.dtype.name]}{list(block)}>", 1


def _passed(value: LaunchArgument, boxes: Iterator[Box]) -> list[tuple[int, Argument]]:
    """The arguments that stand for the value, each with what must divide it."""
    alignment = _declared(value)[1]
    match value:
        case Address(pointer):
            return [(alignment, pointer)]
        case Count(extent) | Offset(extent):
            return [(alignment, extent)]
        case Real(number):
            return [(alignment, float(number))]
        case Nonce():
            return [(alignment, value)]
        case Descriptor(_, shape, strides):
            extents: list[tuple[int, Argument]] = [(1, each) for each in (*shape, *strides)]
            return [(_VECTOR_BYTES, value.tensor_map(next(boxes))), *extents]


def _runtime(value: TritonArgument) -> Iterator[LaunchArgument]:
    if isinstance(value, LaunchArgument):
        yield value
    elif isinstance(value, tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _runtime(item)


@dataclass(frozen=True)
class TritonCall:
    function: str  # "module.name" in the kernels package
    grid: tuple[Extent, ...]
    arguments: Mapping[str, TritonArgument]  # in the order of the function's parameters
    warps: int = 4
    stages: int = 1
    contracts: bool = True

    def specialization(self, capability: int) -> Specialization:
        signature = json.dumps(self.arguments, default=lambda value: {"$": _declared(value)})
        return Specialization(
            self.function, signature, capability, self.warps, self.stages, self.contracts
        )

    def guards(self) -> Iterator[Guard]:
        for blocks, most in zip(self.grid, limits.GRID, strict=False):
            yield Guard(blocks, "<=", most, f"a CUDA grid of at most {most} blocks")
        for value in _runtime(self.arguments):
            if isinstance(value, Count):
                yield Guard(value.value, "<=", limits.COUNT)
            elif isinstance(value, Descriptor):
                yield from (Guard(size, "<=", limits.COUNT) for size in value.shape)

    def launch(self, cubin: Cubin) -> Launch:
        boxes = iter(cubin.boxes)
        passed = [each for value in _runtime(self.arguments) for each in _passed(value, boxes)]
        # Triton ends each parameter list with two pointers to scratch, of which we need none.
        passed += [(1, None)] * 2
        alignments, arguments = zip(*passed, strict=True)
        x, y, z = (*self.grid, 1, 1)[:3]
        code = DeviceCode(cubin.image(), (x, y, z), cubin.threads, cubin.shared_bytes, alignments)
        return Launch(cubin.source.entry, arguments, code)

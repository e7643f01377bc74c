"""A call of a Triton kernel, from which both its specialization and its launch follow."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from fuseline_kernels.cuda import limits
from fuseline_kernels.cuda.specialization import Cubin, Specialization
from fuseline_kernels.extents import Extent, Guard, product, terms
from fuseline_kernels.program import Argument, DeviceCode, Launch, Pointer
from fuseline_kernels.tensors import DType

_VECTOR_BYTES = 16
DESCRIPTOR_BYTES = 128  # the size of a TMA descriptor, and its alignment

ELEMENTS = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "bool": "u8",
    "uint8": "u8",
    "int32": "i32",
    "int64": "i64",
}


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


LaunchArgument: TypeAlias = Address | Count | Offset | Real
# Plain values are compiled in. A mapping reaches the kernel as a named tuple.
TritonArgument: TypeAlias = (
    "LaunchArgument | int | float | str | tuple[TritonArgument, ...]"
    " | Mapping[str, TritonArgument] | None"
)


def count(extent: Extent) -> TritonArgument:
    """Compiled in where it is known."""
    if isinstance(extent, int) and abs(extent) <= limits.COUNT:
        return extent
    return Count(extent, aligned=True)


def offset(extent: Extent) -> TritonArgument:
    """Compiled in where it is known."""
    if isinstance(extent, int) and abs(extent) <= limits.COUNT:
        return extent
    return Offset(extent)


def _passed(value: LaunchArgument) -> tuple[str, int, Argument]:
    """The parameter's type, what divides it, and the argument."""
    match value:
        case Address(pointer, dtype):
            return "*" + ELEMENTS[dtype.name], multiple(pointer.offset), pointer
        case Count(extent):
            return "i32", multiple(extent) if value.aligned else 1, extent
        case Offset(extent):
            return "i64", multiple(extent), extent
        case Real(number):
            return "fp32", 1, float(number)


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
    descriptors: int = 0  # how many TMA descriptors each block makes
    contracts: bool = True

    @property
    def block_scratch_bytes(self) -> int:
        return self.descriptors * DESCRIPTOR_BYTES

    @property
    def scratch_bytes(self) -> Extent:
        return product(self.grid) * self.block_scratch_bytes

    def specialization(self, capability: int) -> Specialization:
        signature = json.dumps(self.arguments, default=lambda value: {"$": _passed(value)[:2]})
        return Specialization(
            self.function, signature, capability, self.warps, self.stages, self.contracts
        )

    def guards(self) -> Iterator[Guard]:
        for blocks, most in zip(self.grid, limits.GRID, strict=False):
            yield Guard(blocks, "<=", most, f"a CUDA grid of at most {most} blocks")
        for value in _runtime(self.arguments):
            if isinstance(value, Count):
                yield Guard(value.value, "<=", limits.COUNT)

    def launch(self, cubin: Cubin, scratch: Pointer | None) -> Launch:
        passed = [_passed(value)[1:] for value in _runtime(self.arguments)]
        # Triton ends each parameter list with its global scratch and its profiler's.
        passed += [(DESCRIPTOR_BYTES, scratch), (1, None)]
        alignments, arguments = zip(*passed, strict=True)
        x, y, z = (*self.grid, 1, 1)[:3]
        code = DeviceCode(cubin.image(), (x, y, z), cubin.threads, cubin.shared_bytes, alignments)
        return Launch(cubin.source.entry, arguments, code)

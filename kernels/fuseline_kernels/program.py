"""A kernel as data: all that the native operator needs to check, allocate and launch."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from fuseline_kernels.extents import Extent, Guard
from fuseline_kernels.tensors import Tensor


@dataclass(frozen=True)
class Pointer:
    """An address, `offset` bytes into a tensor or a workspace buffer."""

    space: Literal["input", "weight", "output", "workspace"]
    slot: int
    offset: Extent = 0


@dataclass(frozen=True)
class TensorMap:
    """What TMA needs to move boxes of a tensor. The launcher encodes it for each launch.

    Axes go innermost first, as the CUDA driver takes them. A tensor without elements has no map:
    the kernel gets zeros in its place, and must not use them.
    """

    start: Pointer
    data_type: int  # a CUtensorMapDataType
    swizzle: int  # a CUtensorMapSwizzle
    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]  # in bytes; 0 for the innermost axis, which is dense
    box: tuple[int, ...]


@dataclass(frozen=True)
class Nonce:
    """A random 64-bit integer from 2^61 to 2^62, which the launcher draws and no request can know.

    A kernel uses it to tell its own writes to a workspace from stale contents.
    """


# None is a null pointer.
Argument: TypeAlias = Pointer | TensorMap | Nonce | Extent | float | None


@dataclass(frozen=True)
class DeviceCode:
    """A cubin, and how to start it."""

    cubin: bytes
    grid: tuple[Extent, Extent, Extent]
    block: int
    shared_bytes: int
    alignments: tuple[int, ...]  # for each argument, what the compiler was told divides it


@dataclass(frozen=True)
class Launch:
    """Starts `entry`: a CPU kernel of the library, or a function in `code`."""

    entry: str
    arguments: tuple[Argument, ...]
    code: DeviceCode | None = None


@dataclass(frozen=True)
class Bucket:
    """The launches for up to `max_rows` rows; None is no limit."""

    launches: tuple[Launch, ...]
    workspace: tuple[Extent, ...] = ()  # bytes of each buffer
    max_rows: int | None = None


@dataclass(frozen=True, kw_only=True)
class Program:
    """The operator's inputs are `inputs`, then `weights`, then `witnesses`.

    A symbol takes its size from the first of their axes that is that symbol alone. Witnesses are
    there only for their shapes. Before anything runs, every type and axis is checked, and so is
    every guard; then the first bucket that admits `rows` is launched.
    """

    backend: Literal["cpu", "cuda"]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    buckets: tuple[Bucket, ...]
    weights: tuple[Tensor, ...] = ()
    witnesses: tuple[Tensor, ...] = ()
    rows: Extent = 0
    guards: tuple[Guard, ...] = ()
    updated: tuple[int, ...] = ()  # inputs that are written to, which a staged run copies back

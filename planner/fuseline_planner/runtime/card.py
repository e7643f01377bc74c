"""Memory on a card and pinned memory on the host, from the driver, and copies between them."""

import ctypes
import math
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from fuseline_kernels.cuda.device import Driver
from fuseline_kernels.support import Unavailable
from fuseline_kernels.tensors import Array, DType
from fuseline_planner.contract.errors import OutOfMemory
from fuseline_planner.runtime.failures import translate

_ALIGNMENT = 256  # as the driver's allocations have it, on which kernels rely
_LEAST_PINNED_BYTES = 1 << 20
_MOST_PINNED_BYTES = 256 << 20  # the system can't page it out


class DeviceTensor(NamedTuple):
    address: int
    dtype: DType
    shape: tuple[int, ...]


@dataclass(frozen=True)
class DeviceBuffer:
    """Memory on a card, which is freed with this object."""

    address: int


class _Shaped(Protocol):
    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> tuple[int, ...]: ...


def lay_out(tensors: Mapping[str, _Shaped], start: int = 0) -> tuple[dict[str, DeviceTensor], int]:
    """Places for the tensors, one after another from an address, and the address after them."""
    placed = {}
    for name, tensor in tensors.items():
        placed[name] = DeviceTensor(start, tensor.dtype, tensor.shape)
        start += -(-math.prod(tensor.shape) * tensor.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    return placed, start


class Card:
    """Use it on the thread that creates it. Copies block, and errors are a session's."""

    def __init__(self, device: int) -> None:
        try:
            self._driver = Driver()
            self._driver.make_current(device)
            self._context = ctypes.c_void_p()
            self._driver.call("cuCtxGetCurrent", ctypes.byref(self._context))
        except Unavailable as error:
            raise translate(error, Path("/")) from error

    def room(self) -> tuple[int, int]:
        """The free bytes, whichever process holds the others, and all the bytes."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value

    def check(self) -> None:
        """Raises `DeviceLost` if a fault has poisoned the context."""
        self._call("cuCtxSynchronize")

    def allocate(self, size: int) -> DeviceBuffer:
        address = ctypes.c_uint64()
        self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        buffer = DeviceBuffer(address.value)
        self._free_with(buffer, "cuMemFree_v2", address)
        return buffer

    def pin(self, size: int) -> "ctypes.Array[ctypes.c_char]":
        address = ctypes.c_uint64()
        self._call("cuMemHostAlloc", ctypes.byref(address), ctypes.c_size_t(size), 0)
        memory = (ctypes.c_char * size).from_address(address.value)
        self._free_with(memory, "cuMemFreeHost", address)
        return memory

    def upload(self, address: int, source: Array) -> None:
        if source.size:
            host, size = ctypes.c_void_p(source.ctypes.data), ctypes.c_size_t(source.nbytes)
            self._call("cuMemcpyHtoD_v2", ctypes.c_uint64(address), host, size)
            self._call("cuStreamSynchronize", None)  # pageable memory may still be on its way

    def download(self, target: Array, address: int) -> None:
        if target.size:
            host, size = ctypes.c_void_p(target.ctypes.data), ctypes.c_size_t(target.nbytes)
            self._call("cuMemcpyDtoH_v2", host, ctypes.c_uint64(address), size)

    def fill(self, address: int, size: int, byte: int) -> None:
        self._call("cuMemsetD8_v2", ctypes.c_uint64(address), byte, ctypes.c_size_t(size))
        self._call("cuStreamSynchronize", None)

    def _call(self, function: str, *arguments: object) -> None:
        try:
            self._driver.call(function, *arguments)
        except Unavailable as error:
            raise translate(error, Path("/")) from error

    def _free_with(self, owner: object, function: str, address: ctypes.c_uint64) -> None:
        def free() -> None:  # on whichever thread lets go of the owner
            with suppress(Unavailable):  # a lost context has taken its memory with it
                self._driver.call("cuCtxPushCurrent_v2", self._context)
                try:
                    self._driver.call(function, address)
                finally:
                    self._driver.call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

        weakref.finalize(owner, free).atexit = False


class PinnedBuffer:
    """Host memory that the card copies to and from directly. It grows, and is used again."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._memory: ctypes.Array[ctypes.c_char] | None = None
        self._loan: weakref.ref[object] | None = None

    def arrays(self, like: Mapping[str, _Shaped]) -> tuple[Array, dict[str, Array]]:
        """A block of bytes, and uninitialised arrays in it where `lay_out` puts them.

        The caller may keep them. Until it frees them, later calls return unpinned memory.
        """
        places, size = lay_out(like)
        block = self._lend(size)
        arrays: dict[str, Array] = {
            name: np.ndarray(place.shape, place.dtype, block, place.address)
            for name, place in places.items()
        }
        return block, arrays

    def holding(self, tensors: Mapping[str, Array]) -> tuple[Array, dict[str, Array]]:
        """As `arrays`, with copies of the tensors in them."""
        block, copies = self.arrays(tensors)
        for name, copy in copies.items():
            copy[...] = tensors[name]
        return block, copies

    def fetched(self, tensors: Mapping[str, DeviceTensor]) -> dict[str, Array]:
        """Copies of tensors that are on the card."""
        _, copies = self.arrays(tensors)
        for name, copy in copies.items():
            self._card.download(copy, tensors[name].address)
        return copies

    def shrink(self, most: int) -> None:
        if self._memory is not None and len(self._memory) > most:
            self._memory = None

    def _lend(self, size: int) -> Array:
        is_lent = self._loan is not None and self._loan() is not None
        if not is_lent and size <= _MOST_PINNED_BYTES:
            with suppress(OutOfMemory):  # ordinary memory is only slower
                if self._memory is None or len(self._memory) < size:
                    self._memory = None
                    self._memory = self._card.pin(max(_LEAST_PINNED_BYTES, _power_of_two(size)))
                # Every view of the block keeps this object alive, and it keeps the memory.
                loan = type(self._memory).from_buffer(self._memory)
                self._loan = weakref.ref(loan)
                return np.frombuffer(memoryview(loan), np.uint8, size)
        return np.empty(size, np.uint8)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()

"""A card's memory, and pinned host memory.

The host can't read a card's addresses, and no overrun reaches a neighbour.
"""

import ctypes
import itertools
import mmap

import numpy as np

from tests.kernels.cuda.standin.errors import Code, require

_SPAN_BITS = 38
_POISONED_BYTES = 1 << 28  # larger blocks stay untouched, and so take no real memory
_FIRST_SPAN = 1 << 20
_spans = itertools.count(_FIRST_SPAN)


def on_device(address):
    return address >> _SPAN_BITS >= _FIRST_SPAN


def host_bytes(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


class Memory:
    def __init__(self):
        self.blocks = {}

    def allocate(self, size):
        require(size > 0, Code.INVALID_VALUE, "an allocation of no bytes")
        address = next(_spans) << _SPAN_BITS
        self.blocks[address] = np.zeros(size, np.uint8)
        if size <= _POISONED_BYTES:
            self.blocks[address][:] = 0xFF
        return address

    def free(self, address):
        require(self.blocks.pop(address, None) is not None, Code.INVALID_VALUE, "not allocated")

    @property
    def size(self):
        return sum(map(len, self.blocks.values()))

    def _block(self, first, end, code):
        base = first >> _SPAN_BITS << _SPAN_BITS
        require(base in self.blocks, code, f"{first:#x} is in no allocation of this context")
        block = self.blocks[base]
        require(end - base <= len(block), code, f"byte {end - base - 1} of a block of {len(block)}")
        return base, block

    def bytes(self, address, size, code=Code.INVALID_VALUE):
        base, block = self._block(address, address + size, code)
        return block[address - base : address - base + size]

    def elements(self, addresses, dtype):
        """An array, and the indices in it of a kernel's accesses."""
        size = dtype.itemsize
        end = int(addresses.max()) + size
        base, block = self._block(int(addresses.min()), end, Code.ILLEGAL_ADDRESS)
        misaligned = int(np.bitwise_or.reduce(addresses)) % size
        require(not misaligned, Code.MISALIGNED_ADDRESS, f"an access of {size} bytes")
        offsets = (addresses - np.uint64(base)).view(np.int64)
        return block[: len(block) // size * size].view(dtype), offsets >> size.bit_length() - 1


class PinnedMemory:
    def __init__(self):
        self._blocks = {}

    def allocate(self, size):
        block = np.frombuffer(mmap.mmap(-1, max(size, 1)), np.uint8)
        self._blocks[block.ctypes.data] = block
        return block.ctypes.data

    def register(self, address, size):
        require(not self.holds(address, 1), Code.INVALID_VALUE, "it is pinned already")
        self._blocks[address] = host_bytes(address, size)

    def free(self, address):
        require(self._blocks.pop(address, None) is not None, Code.INVALID_VALUE, "not pinned")

    def holds(self, address, size):
        return any(0 <= address - at <= len(block) - size for at, block in self._blocks.items())

    def bytes(self, address, size):
        require(self.holds(address, size), Code.ILLEGAL_ADDRESS, "pinned memory that was freed")
        return host_bytes(address, size)

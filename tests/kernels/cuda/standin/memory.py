"""A card's memory. The host can't read its addresses, and no overrun reaches a neighbour."""

import itertools

import numpy as np

from tests.kernels.cuda.standin.errors import Code, require

_SPAN_BITS = 38
_MOST_BYTES = 1 << 35
_POISONED_BYTES = 1 << 28  # larger blocks stay untouched, and so take no real memory
_spans = itertools.count(1 << 20)


class Memory:
    def __init__(self):
        self.blocks = {}

    def allocate(self, size):
        require(size > 0, Code.INVALID_VALUE, "an allocation of no bytes")
        require(size <= _MOST_BYTES, Code.OUT_OF_MEMORY, f"out of memory for {size} bytes")
        address = next(_spans) << _SPAN_BITS
        self.blocks[address] = np.zeros(size, np.uint8)
        if size <= _POISONED_BYTES:
            self.blocks[address][:] = 0xFF
        return address

    def free(self, address):
        require(self.blocks.pop(address, None) is not None, Code.INVALID_VALUE, "not allocated")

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

"""The driver's calls that allocate, fill and copy memory."""

import os

from tests.kernels.cuda.standin.card import MEMORY_BYTES, Card, record
from tests.kernels.cuda.standin.driver.state import write
from tests.kernels.cuda.standin.driver.stream_calls import StreamCalls
from tests.kernels.cuda.standin.errors import Code, require
from tests.kernels.cuda.standin.memory import host_bytes, on_device
from tests.kernels.cuda.standin.streams import later


class MemoryCalls(StreamCalls):
    def _room(self):
        """The free bytes and all the bytes."""
        memory, card = self._context.memory, Card.in_force()
        total = card.memory if card else MEMORY_BYTES
        return max(0, total - (sum(card.held().values()) if card else memory.size)), total

    def _account(self, change):
        if card := Card.in_force():
            card.hold(max(0, card.held().get(os.getpid(), 0) + change))

    def cuMemGetInfo(self, *places):
        for place, size in zip(places, self._room(), strict=True):
            write(place, size)

    def cuMemAlloc(self, address, size):
        self._unsafe("allocating")
        require(size <= self._room()[0], Code.OUT_OF_MEMORY, f"no room for {size} bytes")
        write(address, self._context.memory.allocate(size))
        record("allocations", size)
        self._account(size)

    def cuMemFree(self, address):
        self._unsafe("freeing")
        context = self._context
        context.finish()
        before = context.memory.size
        context.memory.free(address)
        self._account(context.memory.size - before)

    def cuMemHostAlloc(self, address, size, flags):
        self._unsafe("pinning")
        self._context.finish()
        write(address, self.pinned.allocate(size))

    def cuMemHostRegister(self, address, size, flags):
        self._unsafe("pinning")
        self._context.finish()
        self.pinned.register(address, size)

    def cuMemFreeHost(self, address):
        self._unsafe("freeing")
        self._context.finish()
        self.pinned.free(address)

    cuMemHostUnregister = cuMemFreeHost

    def cuMemsetD8Async(self, address, value, size, handle):
        stream = self._stream(handle)
        memory = stream.context.memory
        memory.bytes(address, size)
        stream.submit(later(lambda: memory.bytes(address, size, Code.ILLEGAL_ADDRESS).fill(value)))

    def cuMemsetD8(self, address, value, size):
        self._unsafe("the default stream")
        self.cuMemsetD8Async(address, value, size, 0)

    def _copy(self, kind, target, source, size, handle):
        """Pageable memory is read before the call returns, and written before it returns."""
        stream = self._stream(handle)
        memory = stream.context.memory
        places = (kind != "to_host", kind != "to_device")
        right = (on_device(target), on_device(source)) == places
        require(right, Code.INVALID_VALUE, f"the pointers are not those of a copy {kind}")
        for address in filter(on_device, (target, source)):
            memory.bytes(address, size)
        pinned = any(self.pinned.holds(address, size) for address in (target, source))
        pageable = kind != "on_device" and not pinned
        if pageable and stream.capture:
            stream.capture.refuse("a copy of pageable memory")
        staged = host_bytes(source, size).copy() if pageable and kind == "to_device" else None

        def at(address):
            if on_device(address):
                return memory.bytes(address, size, Code.ILLEGAL_ADDRESS)
            return self.pinned.bytes(address, size) if pinned else host_bytes(address, size)

        def run():
            at(target)[:] = at(source) if staged is None else staged

        def start(stream, replayed):
            record(kind, [size, pinned])
            stream.queue.put(run)

        stream.submit(start)
        if pageable and kind == "to_host":
            self._wait(stream.queue.finish)

    def cuMemcpyHtoDAsync(self, *arguments):
        self._copy("to_device", *arguments)

    def cuMemcpyDtoHAsync(self, *arguments):
        self._copy("to_host", *arguments)

    def cuMemcpyDtoDAsync(self, *arguments):
        self._copy("on_device", *arguments)

    def cuMemcpyHtoD(self, address, host, size):
        """From pageable memory, the data may not have arrived when this returns."""
        self._unsafe("the default stream")
        self.cuMemcpyHtoDAsync(address, host, size, 0)
        if self.pinned.holds(host, size):
            self.cuStreamSynchronize(0)

    def cuMemcpyDtoH(self, host, address, size):
        self._unsafe("the default stream")
        self.cuMemcpyDtoHAsync(host, address, size, 0)
        self.cuStreamSynchronize(0)

    def cuMemcpyDtoD(self, target, source, size):
        self._unsafe("the default stream")
        self.cuMemcpyDtoDAsync(target, source, size, 0)

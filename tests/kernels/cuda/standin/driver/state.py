"""What all of the driver's calls share: handles, each thread's contexts, and captures."""

import ctypes
import itertools
import threading
from collections import defaultdict

from tests.kernels.cuda.standin.card import Card
from tests.kernels.cuda.standin.errors import Code, Refusal, require
from tests.kernels.cuda.standin.memory import PinnedMemory
from tests.kernels.cuda.standin.streams import Stream

DEFAULT_STREAMS = (0, 1, 2)


def write(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


class DriverState:
    def __init__(self):
        self.calls = []  # their names, for tests to read; so is `launches`
        self.launches = []
        self.objects = {}
        self.pinned = PinnedMemory()
        self.started = False
        self.texts = {}  # of the latest refusal with each code
        self._handles = itertools.count(0x1000, 0x10)
        self._primary = {}
        self._captures = []
        self._stacks = defaultdict(list)

    def forget_faults(self):
        """As if the process had started again."""
        for context in self._primary.values():
            self.objects[context].finish()
            self.objects[context].fault = None

    def _register(self, thing):
        handle = next(self._handles)
        self.objects[handle] = thing
        return handle

    def _find(self, handle, kind, code=Code.INVALID_HANDLE):
        require(isinstance(self.objects.get(handle), kind), code, f"no {kind.__name__.lower()}")
        return self.objects[handle]

    def _owned(self, handle, kind):
        context, thing = self._context, self._find(handle, kind)
        require(thing.context is context, Code.INVALID_HANDLE, f"another context's {kind.__name__}")
        return thing

    def _stream(self, handle):
        if handle in DEFAULT_STREAMS:
            return Stream(self._context, self._context.default_queue)
        return self._owned(handle, Stream)

    @property
    def stack(self):
        return self._stacks[threading.get_native_id()]

    @property
    def _context(self):
        require(self.stack, Code.INVALID_CONTEXT, "the thread has no current context")
        context = self.objects[self.stack[-1]]
        if context.fault and Card.in_force():
            raise Refusal(context.fault.code, context.fault.detail)
        return context

    def _wait(self, finish):
        finish()
        fault, self._context.fault = self._context.fault, None
        if fault:
            raise fault

    def _unsafe(self, what):
        """Calls that may wait for the whole card are refused while a stream is captured."""
        for capture in self._captures:
            if capture.forbids_unsafe_calls:
                capture.refuse(what)

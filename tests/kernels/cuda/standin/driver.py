"""The driver's calls, with the checks that a real one makes.

As on a card, a kernel's fault shows only when somebody waits. With a `Card` in force it is sticky.
Without one it is then forgotten, so that one test process can provoke many.
"""

import ctypes
import itertools
import os
import threading
from collections import defaultdict
from dataclasses import dataclass

from fuseline_kernels.cuda.device import DRIVER_VARIABLE
from fuseline_kernels.cuda.specialization import Cubin
from tests.kernels.cuda.standin import CAPABILITIES, tensor_maps
from tests.kernels.cuda.standin.card import MEMORY_BYTES, Card, record
from tests.kernels.cuda.standin.errors import Code, Refusal, require
from tests.kernels.cuda.standin.image import Image, read_image
from tests.kernels.cuda.standin.memory import PinnedMemory, host_bytes, on_device
from tests.kernels.cuda.standin.streams import (
    RELAXED,
    Capture,
    Context,
    Event,
    Graph,
    Queue,
    RunnableGraph,
    Stream,
    later,
)

# From the table of compute capabilities in NVIDIA's programming guide.
_SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
_MULTIPROCESSORS = {75: 40, 80: 108, 86: 72, 89: 58, 90: 132, 100: 148, 120: 170}
_GRID = (2**31 - 1, 65535, 65535)
_DEFAULT_STREAMS = (0, 1, 2)
_NON_BLOCKING, _UNTIMED = 1, 2  # flags of a stream, and of an event


@dataclass(eq=False)
class Module:
    """It has one function, which shares its handle."""

    context: Context
    image: Image
    shared_limit: int = 48 * 1024


@dataclass(frozen=True)
class Started:
    entry: str
    device: int
    stream: int
    thread: int
    grid: tuple[int, int, int]
    cubin: Cubin


def write(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def attributes(device):
    """By the values of CUdevice_attribute, which the runtime's enumeration shares."""
    sm, card = _capability(device), Card.in_force()
    shared = _SHARED_KIB[sm] * 1024
    return {
        1: 1024,  # threads in a block
        **dict(zip((5, 6, 7), _GRID, strict=True)),
        8: 48 * 1024,  # shared memory, without opting in
        10: 32,  # threads in a warp
        16: (card and card.multiprocessors) or _MULTIPROCESSORS[sm],
        38: 50 << 20,  # the L2 cache
        39: 2048,  # threads in a multiprocessor
        75: sm // 10,
        76: sm % 10,
        81: shared + 1024,  # in a multiprocessor
        97: shared,
    }


def _capability(device):
    require(device < len(CAPABILITIES), Code.INVALID_DEVICE, f"no device {device}")
    return CAPABILITIES[device]


class Driver:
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

    def cost(self, started):
        """A kernel's milliseconds. A test may replace this."""
        return 0.01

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
        if handle in _DEFAULT_STREAMS:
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

    # Devices and contexts

    def cuInit(self, flags):
        require(flags == 0, Code.INVALID_VALUE, "flags must be 0")
        # A process that has loaded the libraries keeps them, but only their tests get a card.
        require(os.environ.get(DRIVER_VARIABLE), Code.NO_DEVICE, "the stand-in is not in force")
        self.started = True

    def cuGetErrorString(self, code, text):
        write(text, ctypes.addressof(self.texts[code]))

    cuGetErrorName = cuGetErrorString

    def cuDriverGetVersion(self, version):
        write(version, 13000, ctypes.c_int)

    def cuDeviceGetCount(self, count):
        write(count, len(CAPABILITIES), ctypes.c_int)

    def cuDeviceGet(self, device, ordinal):
        _capability(ordinal)
        write(device, ordinal, ctypes.c_int)

    def cuDeviceGetName(self, name, size, device):
        write(name, b"Stand-in sm_%d" % _capability(device), ctypes.c_char * size)

    def cuDeviceGetAttribute(self, value, attribute, device):
        known = attributes(device)
        require(attribute in known, Code.NOT_SUPPORTED, f"the stand-in lacks attribute {attribute}")
        write(value, known[attribute], ctypes.c_int)

    def cuDeviceTotalMem(self, size, device):
        card = Card.in_force()
        write(size, card.memory if card else MEMORY_BYTES)

    def cuDevicePrimaryCtxRetain(self, context, device):
        _capability(device)
        if device not in self._primary:
            self._primary[device] = self._register(Context(device))
        write(context, self._primary[device])

    def cuDevicePrimaryCtxRelease(self, device):
        require(device in self._primary, Code.INVALID_CONTEXT, "it was not retained")

    def cuCtxGetCurrent(self, context):
        write(context, self.stack[-1] if self.stack else 0)

    def cuCtxSetCurrent(self, context):
        del self.stack[-1:]
        if context:
            self.cuCtxPushCurrent(context)

    def cuCtxGetDevice(self, device):
        write(device, self._context.device, ctypes.c_int)

    def cuCtxPushCurrent(self, context):
        self._find(context, Context, Code.INVALID_CONTEXT)
        self.stack.append(context)

    def cuCtxPopCurrent(self, context):
        require(self.stack, Code.INVALID_CONTEXT, "the thread has no current context")
        write(context, self.stack.pop())

    def cuCtxSynchronize(self):
        for capture in self._captures:
            capture.refuse("waiting for the card")
        self._wait(self._context.finish)

    # Modules

    def cuModuleLoadData(self, module, address):
        context, image = self._context, read_image(address)
        built, card = image.capability, context.capability
        runs = built == card or built // 10 == card // 10 == 8 and built < card  # noqa: RUF021
        require(runs, Code.NO_BINARY_FOR_GPU, f"code for sm_{built} on sm_{card}")
        write(module, self._register(Module(context, image)))

    def cuModuleUnload(self, module):
        self._owned(module, Module)
        del self.objects[module]

    def cuModuleGetFunction(self, function, module, name):
        entry = ctypes.string_at(name).decode()
        require(entry == self._owned(module, Module).image.entry, Code.NOT_FOUND, entry)
        write(function, module)

    def cuFuncSetAttribute(self, function, attribute, value):
        module = self._owned(function, Module)
        most = _SHARED_KIB[module.context.capability] * 1024
        require(attribute == 8 and value <= most, Code.INVALID_VALUE, "too much shared memory")
        module.shared_limit = value

    # Streams, events and graphs

    def cuStreamCreate(self, handle, flags):
        context = self._context
        stream = Stream(context, context.default_queue)
        if flags & _NON_BLOCKING:
            stream.queue = Queue(context)
            context.queues.append(stream.queue)
        stream.handle = self._register(stream)
        write(handle, stream.handle)

    def cuStreamDestroy(self, handle):
        stream = self._find(handle, Stream)
        stream.queue.finish()
        if stream.queue is not stream.context.default_queue:
            stream.context.queues.remove(stream.queue)
        if stream.capture:
            self._captures.remove(stream.capture)
        del self.objects[handle]

    def cuStreamSynchronize(self, handle):
        stream = self._stream(handle)
        if stream.capture:
            stream.capture.refuse("waiting")
        self._unsafe("waiting")
        self._wait(stream.queue.finish)

    def cuStreamWaitEvent(self, handle, event, flags):
        stream, event = self._stream(handle), self._find(event, Event)
        same = stream.capture is event.capture
        require(same, Code.NOT_SUPPORTED, "the stand-in captures one stream alone")
        if not stream.capture:
            stream.submit(later(event.waiter()))

    def cuEventCreate(self, event, flags):
        write(event, self._register(Event(self._context, timed=not flags & _UNTIMED)))

    def cuEventRecord(self, event, stream):
        self._owned(event, Event).record(self._stream(stream))

    def cuEventSynchronize(self, event):
        self._unsafe("waiting")
        event = self._find(event, Event)
        require(not event.capture, Code.INVALID_VALUE, "the event was recorded in a capture")
        if event.place:
            event.place[0].only_timed = False
        self._wait(event.waiter())

    def cuLaunchHostFunc(self, handle, function, data):
        """Fuseline holds a stream with one only to time the kernels behind it, at sizes that
        would take the interpreter hours. So until somebody waits for an event of that stream, its
        kernels only advance the clock, and their outputs are left unwritten."""
        stream = self._stream(handle)
        stream.submit(later(lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(data)))
        stream.queue.only_timed = True

    def cuEventElapsedTime(self, milliseconds, *events):
        start, end = events = [self._owned(event, Event) for event in events]
        usable = all(event.timed and event.place and not event.capture for event in events)
        require(usable, Code.INVALID_HANDLE, "an event that is not timed, or not recorded")
        require(None not in (start.reached, end.reached), Code.NOT_READY, "nobody waited for it")
        write(milliseconds, end.reached - start.reached, ctypes.c_float)

    def cuEventDestroy(self, event):
        self._find(event, Event)
        del self.objects[event]

    def cuStreamBeginCapture(self, handle, mode):
        captured = handle not in _DEFAULT_STREAMS
        require(captured, Code.STREAM_CAPTURE_UNSUPPORTED, "capturing the default stream")
        stream = self._stream(handle)
        require(not stream.capture, Code.ILLEGAL_STATE, "the stream is being captured already")
        stream.capture = Capture(mode)
        self._captures.append(stream.capture)

    def cuStreamIsCapturing(self, handle, status):
        capture = self._stream(handle).capture
        write(status, 1 + capture.broken if capture else 0, ctypes.c_int)

    def cuStreamEndCapture(self, handle, graph):
        stream = self._stream(handle)
        capture = stream.capture
        require(capture, Code.ILLEGAL_STATE, "the stream is not being captured")
        allowed = capture.ours or capture.mode == RELAXED
        require(allowed, Code.STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture")
        stream.capture = None
        self._captures.remove(capture)
        write(graph, 0)
        require(not capture.broken, Code.STREAM_CAPTURE_INVALIDATED, "a broken capture")
        record("captures", len(capture.nodes))
        write(graph, self._register(Graph(stream.context, capture.nodes)))

    def cuGraphInstantiateWithFlags(self, runnable, graph, flags):
        nodes = self._owned(graph, Graph).nodes
        write(runnable, self._register(RunnableGraph(self._context, nodes)))

    def cuGraphLaunch(self, runnable, handle):
        stream, nodes = self._stream(handle), self._owned(runnable, RunnableGraph).nodes
        if stream.capture:
            stream.capture.refuse("launching a graph")
        record("graphs", len(nodes))
        for node in nodes:
            stream.submit(node, replayed=True)

    def cuGraphDestroy(self, graph):
        self._find(graph, Graph)
        del self.objects[graph]

    cuGraphExecDestroy = cuGraphDestroy

    # Memory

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

    # Kernels

    def cuTensorMapEncodeTiled(self, *words):
        tensor_maps.encode(self._context.capability, *words)

    def cuLaunchKernel(self, function, *words):
        grid, block, (shared, stream, parameters, _) = words[:3], words[3:6], words[6:]
        module = self._owned(function, Module)
        image, context = module.image, module.context
        fits = all(0 < blocks <= most for blocks, most in zip(grid, _GRID, strict=True))
        require(fits, Code.INVALID_VALUE, f"a grid of {grid}")
        required = (image.threads, 1, 1)
        require(block == required, Code.INVALID_VALUE, f"a block of {block}, not {required}")
        require(image.registers * block[0] <= 65536, Code.LAUNCH_OUT_OF_RESOURCES, "registers")
        require(shared <= module.shared_limit, Code.INVALID_VALUE, "shared memory not opted in to")
        # The list has no length, so one that is too short leads a real driver astray too.
        places = (ctypes.c_void_p * len(image.parameter_bytes)).from_address(parameters)
        values = list(map(ctypes.string_at, places, image.parameter_bytes))

        def start(stream, replayed):
            thread = threading.get_ident()
            started = Started(image.entry, context.device, stream.handle, thread, grid, image.cubin)
            self.launches.append(started)
            record("replayed" if replayed else "launches", image.entry)
            stream.queue.put(lambda: context.advance(self.cost(started)))
            if not stream.queue.only_timed:
                stream.queue.put(run)

        def run():
            try:
                card = Card.in_force()
                require(not (card and card.take_fault()), Code.ILLEGAL_ADDRESS, "a test's fault")
                _execute(image.cubin, grid, shared, values, context.memory)
            except Refusal as fault:
                raise Refusal(fault.code, f"in {image.entry}, {fault.detail}") from None

        self._stream(stream).submit(start)


def _execute(cubin, grid, shared, values, memory):
    from tests.kernels.cuda.standin import interpreter  # late: Triton is slow to import

    require(shared >= cubin.shared_bytes, Code.ILLEGAL_ADDRESS, "too little shared memory")
    parameters = iter(values[:-2])  # less Triton's two pointers to scratch
    interpreter.run(cubin, grid, parameters, memory)
    assert next(parameters, None) is None, "the cubin has more parameters than its source"


DRIVER = Driver()

"""The driver's calls, with the checks that a real one makes.

A launch runs at once, but as on a card its fault shows only when somebody waits. Unlike a card's,
the fault is then forgotten, so that one test process can provoke many.
"""

import ctypes
import itertools
import threading
import traceback
from collections import defaultdict
from dataclasses import dataclass, field

from fuseline_kernels.cuda.specialization import Cubin
from tests.kernels.cuda.standin import CAPABILITIES, library
from tests.kernels.cuda.standin.errors import Code, Refusal, require
from tests.kernels.cuda.standin.image import Image, read_image
from tests.kernels.cuda.standin.memory import Memory

# From the table of compute capabilities in NVIDIA's programming guide.
_SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
_MULTIPROCESSORS = {75: 40, 80: 108, 86: 72, 89: 58, 90: 132, 100: 148, 120: 170}
_GRID = (2**31 - 1, 65535, 65535)


@dataclass(eq=False)
class Context:
    device: int
    memory: Memory = field(default_factory=Memory)
    fault: Refusal | None = None

    @property
    def capability(self):
        return CAPABILITIES[self.device]


@dataclass(eq=False)
class Module:
    """It has one function, which shares its handle."""

    context: Context
    image: Image
    shared_limit: int = 48 * 1024


@dataclass(eq=False)
class Graph:
    context: Context
    launches: list = field(default_factory=list)


class RunnableGraph(Graph):
    pass


@dataclass(eq=False)
class Stream:
    context: Context
    capture: Graph | None = None


@dataclass(frozen=True)
class Started:
    entry: str
    device: int
    stream: int
    thread: int
    grid: tuple[int, int, int]
    cubin: Cubin


def _write(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


class Driver:
    def __init__(self):
        self.calls = []  # their names, for tests to read; so is `launches`
        self.launches = []
        self.objects = {}
        self._handles = itertools.count(0x1000, 0x10)
        self._primary = {}
        self._stacks = defaultdict(list)
        self._details = {}
        self._started = False
        self._lock = threading.RLock()

    def dispatch(self, name, words, count):
        with self._lock:
            name = name.decode().removesuffix("_v2")
            self.calls.append(name)
            try:
                needs_init = name not in ("cuInit", "cuGetErrorString")
                require(self._started or not needs_init, Code.NOT_INITIALIZED, "no cuInit")
                getattr(self, name)(*words[:count])
                return 0
            except Refusal as error:
                refusal = error
            except Exception:  # ctypes would print it, and report success
                refusal = Refusal(Code.LAUNCH_FAILED, traceback.format_exc(limit=-4))
            self._details[refusal.code] = ctypes.create_string_buffer(str(refusal).encode())
            return refusal.code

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

    @property
    def _stack(self):
        return self._stacks[threading.get_ident()]

    @property
    def _context(self):
        require(self._stack, Code.INVALID_CONTEXT, "the thread has no current context")
        return self.objects[self._stack[-1]]

    def _wait(self):
        fault, self._context.fault = self._context.fault, None
        if fault:
            raise fault

    def _capability(self, device):
        require(device < len(CAPABILITIES), Code.INVALID_DEVICE, f"no device {device}")
        return CAPABILITIES[device]

    def cuInit(self, flags):
        require(flags == 0, Code.INVALID_VALUE, "flags must be 0")
        self._started = True

    def cuGetErrorString(self, code, text):
        _write(text, ctypes.addressof(self._details[code]))

    def cuDriverGetVersion(self, version):
        _write(version, 13000, ctypes.c_int)

    def cuDeviceGetCount(self, count):
        _write(count, len(CAPABILITIES), ctypes.c_int)

    def cuDeviceGet(self, device, ordinal):
        self._capability(ordinal)
        _write(device, ordinal, ctypes.c_int)

    def cuDeviceGetName(self, name, size, device):
        _write(name, b"Stand-in sm_%d" % self._capability(device), ctypes.c_char * size)

    def cuDeviceGetAttribute(self, value, attribute, device):
        sm = self._capability(device)
        facts = {16: _MULTIPROCESSORS[sm], 75: sm // 10, 76: sm % 10, 97: _SHARED_KIB[sm] * 1024}
        _write(value, facts[attribute], ctypes.c_int)

    def cuDevicePrimaryCtxRetain(self, context, device):
        self._capability(device)
        if device not in self._primary:
            self._primary[device] = self._register(Context(device))
        _write(context, self._primary[device])

    def cuCtxGetCurrent(self, context):
        _write(context, self._stack[-1] if self._stack else 0)

    def cuCtxSetCurrent(self, context):
        del self._stack[-1:]
        if context:
            self.cuCtxPushCurrent(context)

    def cuCtxGetDevice(self, device):
        _write(device, self._context.device, ctypes.c_int)

    def cuCtxPushCurrent(self, context):
        self._find(context, Context, Code.INVALID_CONTEXT)
        self._stack.append(context)

    def cuCtxPopCurrent(self, context):
        require(self._stack, Code.INVALID_CONTEXT, "the thread has no current context")
        _write(context, self._stack.pop())

    def cuModuleLoadData(self, module, address):
        context, image = self._context, read_image(address)
        built, card = image.capability, context.capability
        runs = built == card or built // 10 == card // 10 == 8 and built < card  # noqa: RUF021
        require(runs, Code.NO_BINARY_FOR_GPU, f"code for sm_{built} on sm_{card}")
        _write(module, self._register(Module(context, image)))

    def cuModuleUnload(self, module):
        self._owned(module, Module)
        del self.objects[module]

    def cuModuleGetFunction(self, function, module, name):
        entry = ctypes.string_at(name).decode()
        require(entry == self._owned(module, Module).image.entry, Code.NOT_FOUND, entry)
        _write(function, module)

    def cuFuncSetAttribute(self, function, attribute, value):
        module = self._owned(function, Module)
        most = _SHARED_KIB[module.context.capability] * 1024
        require(attribute == 8 and value <= most, Code.INVALID_VALUE, "too much shared memory")
        module.shared_limit = value

    def cuStreamCreate(self, stream, flags):
        _write(stream, self._register(Stream(self._context)))

    def cuStreamDestroy(self, stream):
        self._find(stream, Stream)
        del self.objects[stream]

    def cuStreamSynchronize(self, stream):
        if stream:
            capture = self._owned(stream, Stream).capture
            require(not capture, Code.STREAM_CAPTURE_UNSUPPORTED, "waiting during a capture")
        self._wait()

    def cuStreamBeginCapture(self, stream, mode):
        self._owned(stream, Stream).capture = Graph(self._context)

    def cuStreamEndCapture(self, stream, graph):
        stream = self._owned(stream, Stream)
        _write(graph, self._register(stream.capture))
        stream.capture = None

    def cuGraphInstantiateWithFlags(self, runnable, graph, flags):
        launches = self._owned(graph, Graph).launches
        _write(runnable, self._register(RunnableGraph(self._context, launches)))

    def cuGraphLaunch(self, runnable, stream):
        self._owned(stream, Stream)
        for launch in self._owned(runnable, RunnableGraph).launches:
            self._start(stream, *launch)

    def cuGraphDestroy(self, graph):
        self._find(graph, Graph)
        del self.objects[graph]

    cuGraphExecDestroy = cuGraphDestroy

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self._owned(stream, Stream)
        self._context.memory.bytes(target, size)[:] = self._context.memory.bytes(source, size)

    def cuMemAlloc(self, address, size):
        _write(address, self._context.memory.allocate(size))

    def cuMemFree(self, address):
        self._context.memory.free(address)

    def cuMemsetD8(self, address, value, size):
        self._context.memory.bytes(address, size)[:] = value

    def cuMemcpyHtoD(self, address, host, size):
        ctypes.memmove(self._context.memory.bytes(address, size).ctypes.data, host, size)

    def cuMemcpyDtoH(self, host, address, size):
        self._wait()
        ctypes.memmove(host, self._context.memory.bytes(address, size).ctypes.data, size)

    def cuLaunchKernel(self, function, *words):
        grid, block, (shared, stream, parameters, _) = words[:3], words[3:6], words[6:]
        module = self._owned(function, Module)
        image, capture = module.image, stream and self._owned(stream, Stream).capture
        fits = all(0 < blocks <= most for blocks, most in zip(grid, _GRID, strict=True))
        require(fits, Code.INVALID_VALUE, f"a grid of {grid}")
        required = (image.threads, 1, 1)
        require(block == required, Code.INVALID_VALUE, f"a block of {block}, not {required}")
        require(image.registers * block[0] <= 65536, Code.LAUNCH_OUT_OF_RESOURCES, "registers")
        require(shared <= module.shared_limit, Code.INVALID_VALUE, "shared memory not opted in to")
        # The list has no length, so one that is too short leads a real driver astray too.
        places = (ctypes.c_void_p * len(image.parameter_bytes)).from_address(parameters)
        values = list(map(ctypes.string_at, places, image.parameter_bytes))
        if capture:
            capture.launches.append((module, grid, shared, values))
        else:
            self._start(stream, module, grid, shared, values)

    def _start(self, stream, module, grid, shared, values):
        image, context = module.image, module.context
        self.launches.append(
            Started(image.entry, context.device, stream, threading.get_ident(), grid, image.cubin)
        )
        try:
            _execute(image.cubin, grid, shared, values, context.memory)
        except Refusal as fault:
            context.fault = context.fault or Refusal(
                fault.code, f"in {image.entry}, {fault.detail}"
            )


def _execute(cubin, grid, shared, values, memory):
    from tests.kernels.cuda.standin import interpreter  # late: Triton is slow to import

    require(shared >= cubin.shared_bytes, Code.ILLEGAL_ADDRESS, "too little shared memory")
    *declared, scratch, _ = values
    if size := cubin.scratch_bytes * grid[0] * grid[1] * grid[2]:
        address = int.from_bytes(scratch, "little")
        require(address % 128 == 0, Code.MISALIGNED_ADDRESS, "the scratch for TMA descriptors")
        memory.bytes(address, size, Code.ILLEGAL_ADDRESS)[:] = 0xFF
    parameters = iter(declared)
    interpreter.run(cubin.source, grid, parameters, memory)
    assert next(parameters, None) is None, "the cubin has more parameters than its source"


DRIVER = Driver()
_DISPATCH = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int
)(DRIVER.dispatch)


def connect():
    """The library calls this, once."""
    slot = ctypes.c_void_p.in_dll(ctypes.CDLL(library()), "standin_dispatch")
    slot.value = ctypes.cast(_DISPATCH, ctypes.c_void_p).value

"""Plays ORT's CUDA provider, so that the direct mode runs wherever there is a driver.

It hands a private copy of our library an API table, and calls the CUDA operator as ORT would: with
device pointers and a non-blocking stream, on a thread that has never touched CUDA.
"""

import ctypes
import itertools
import math
import re
import shutil
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from ctypes import CFUNCTYPE, byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from onnx import helper

from fuseline_kernels import library_path, operator
from fuseline_kernels.cuda.device import Driver

_DECLARATION = (Path(__file__).parents[2] / "kernels" / "native" / "ort" / "api.h").read_text()
_FIELDS = re.findall(r"^  FIELD\([^,]+, (\w+),", _DECLARATION, re.MULTILINE)
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class OperatorError(Exception):
    pass


@dataclass
class Value:
    dtype: np.dtype
    shape: tuple
    address: int


@dataclass
class Run:
    """An OrtKernelContext. Computed again, it uses the same memory and only launches."""

    node: "Operator"
    inputs: list
    outputs: dict = field(default_factory=dict)
    scratch: int | None = None

    @cached_property
    def handle(self):
        return api().handle(self)

    @property
    def results(self):
        return [self.outputs[index] for index in sorted(self.outputs)]

    def compute(self):
        api().check(api().call("KernelComputeV2", self.node.kernel, self.handle))


def _write(address, value, kind=c_uint64):
    kind.from_address(address).value = value


class Api:
    """The table's functions, by ORT's names. A handle is a key of `objects`."""

    def __init__(self):
        self.objects, self._handles, self.operators = {}, itertools.count(8, 8), []
        slots = re.findall(r"SLOT\((\d+), [^,]+, (\w+), (.*)\)", _DECLARATION)
        self._callbacks = {int(i): self._callback(name, types) for i, name, types in slots}
        self._table = (c_void_p * (max(self._callbacks) + 1))()
        for index, callback in self._callbacks.items():
            self._table[index] = ctypes.cast(callback, c_void_p)
        get_api = CFUNCTYPE(c_void_p, c_int)(lambda version: ctypes.addressof(self._table))
        base = (c_void_p * 2)(ctypes.cast(get_api, c_void_p))
        # The library binds to the first table that it sees, which may have been ORT's own.
        with tempfile.TemporaryDirectory() as folder:
            register = ctypes.CDLL(shutil.copy(library_path(), folder)).RegisterCustomOps
        register.restype = c_void_p
        self.check(register(None, base))
        (self.operator,) = (op for op in self.operators if self._provider(op).startswith(b"CUDA"))

    def _callback(self, name, types):
        def call(*arguments):
            try:
                return getattr(self, name)(*arguments) or 0
            except Exception:
                return self.handle(ctypes.create_string_buffer(traceback.format_exc().encode()))

        return CFUNCTYPE(c_uint64, *[c_uint64] * (types.count(",") + 1))(call)

    def _provider(self, op):
        return ctypes.string_at(self.call("GetExecutionProviderType", op, of=op))

    def call(self, name, *arguments, of=None):
        """A function of the OrtCustomOp, whose fields come after its version."""
        place = (of or self.operator) + 8 * (1 + _FIELDS.index(name))
        function = c_uint64.from_address(place).value
        return CFUNCTYPE(c_void_p, *[c_void_p] * len(arguments))(function)(*arguments)

    def handle(self, thing):
        key = next(self._handles)
        self.objects[key] = thing
        return key

    def check(self, status):
        if status:
            raise OperatorError(self.objects.pop(status).value.decode())

    def _release(self, handle):
        del self.objects[handle]

    def _describe(self, handle, out):
        _write(out, self.handle(self.objects[handle]))

    ReleaseStatus = ReleaseValue = ReleaseAllocator = ReleaseTensorTypeAndShapeInfo = _release
    GetTensorTypeAndShape = _describe

    def CreateStatus(self, code, message):
        return self.handle(ctypes.create_string_buffer(ctypes.string_at(message)))

    def GetErrorMessage(self, status):
        return ctypes.addressof(self.objects[status])

    def CreateCustomOpDomain(self, name, out):
        _write(out, 1)

    def CustomOpDomain_Add(self, domain, op):
        self.operators.append(op)

    def AddCustomOpDomain(self, options, domain):
        pass

    def GetAllocatorWithDefaultOptions(self, out):
        _write(out, 1)

    def GetTensorMutableData(self, value, out):
        _write(out, self.objects[value].address)

    def GetTensorElementType(self, value, out):
        _write(out, helper.np_dtype_to_tensor_dtype(self.objects[value].dtype), c_int)

    def GetDimensionsCount(self, value, out):
        _write(out, len(self.objects[value].shape))

    def GetDimensions(self, value, out, rank):
        for axis, size in enumerate(self.objects[value].shape):
            _write(out + 8 * axis, size)

    def KernelInfoGetAttributeArray_int64(self, node, name, out, count):
        words = np.array(self.objects[node].attributes[ctypes.string_at(name).decode()], np.int64)
        _write(count, len(words))
        if out:
            ctypes.memmove(out, words.ctypes.data, words.nbytes)

    def KernelInfoGetAttribute_tensor(self, node, name, allocator, out):
        array = self.objects[node].attributes[ctypes.string_at(name).decode()]
        _write(out, self.handle(Value(array.dtype, array.shape, array.ctypes.data)))

    def KernelInfo_GetInputCount(self, node, out):
        _write(out, self.objects[node].input_count)

    def KernelInfo_GetOutputCount(self, node, out):
        _write(out, len(self.objects[node].output_types))

    def KernelInfoGetAllocator(self, node, memory_type, out):
        self._describe(node, out)

    def AllocatorGetInfo(self, allocator, out):
        _write(out, allocator)

    def MemoryInfoGetId(self, memory, out):
        _write(out, self.objects[memory].card.device, c_int)

    def KernelContext_GetInput(self, run, index, out):
        _write(out, self.objects[run].inputs[index])

    def KernelContext_GetOutput(self, run, index, sizes, rank, out):
        run = self.objects[run]
        if index not in run.outputs:
            shape = tuple(c_uint64.from_address(sizes + 8 * axis).value for axis in range(rank))
            run.outputs[index] = run.node.card.zeros(run.node.output_types[index], shape)
        _write(out, run.outputs[index])

    def KernelContext_GetGPUComputeStream(self, run, out):
        _write(out, self.objects[run].node.card.stream.value)

    def KernelContext_GetAllocator(self, run, memory, out):
        self._describe(memory, out)

    def KernelContext_GetScratchBuffer(self, run, memory, size, out):
        run, card = self.objects[run], self.objects[memory].card
        if run.scratch is None:
            run.scratch = card.allocate(size)
        card.scratch_taken.append(run.scratch)
        _write(out, run.scratch)

    def AllocatorFree(self, allocator, address):
        # The memory really goes when the card is closed, which is after the stream has used it.
        self.objects[allocator].card.scratch_freed.append(address)


api = cache(Api)


class Card:
    """A stream and memory on one card. A tensor there is known by its handle in `api()`."""

    def __init__(self, device=0, stream=None):
        """It makes a stream of its own unless it is given one."""
        self.device, self.driver, self._context = device, Driver(), c_void_p()
        self.scratch_taken, self.scratch_freed = [], []
        self.cleanup, self.stream = ExitStack(), c_void_p(stream)
        card = self.driver.handle(device)
        self.driver.call("cuDevicePrimaryCtxRetain", byref(self._context), card)
        if stream is None:
            self.on_card("cuStreamCreate", byref(self.stream), _NON_BLOCKING)
            self.cleanup.callback(self.on_card, "cuStreamDestroy_v2", self.stream)

    def on_card(self, function, *arguments):
        """Leaves no context behind, which would hide a launcher that sets none."""
        self.driver.call("cuCtxPushCurrent_v2", self._context)
        try:
            self.driver.call(function, *arguments)
        finally:
            self.driver.call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def allocate(self, size):
        address = c_uint64()
        if size:
            self.on_card("cuMemAlloc_v2", byref(address), c_size_t(size))
            self.cleanup.callback(self.on_card, "cuMemFree_v2", address)
        return address.value

    def write(self, address, array):
        if array.nbytes:
            array = np.ascontiguousarray(array)
            host, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
            self.on_card("cuMemcpyHtoD_v2", c_uint64(address), host, size)
            self.on_card("cuStreamSynchronize", None)  # our stream does not wait for copies

    def upload(self, array, skew=0):
        """`skew` moves the data off the allocation's start, as a caller's own buffer may be."""
        address = self.allocate(array.nbytes + skew) + skew
        self.write(address, array)
        return api().handle(Value(array.dtype, array.shape, address))

    def zeros(self, dtype, shape):
        size = math.prod(shape) * dtype.itemsize
        if address := self.allocate(size):
            self.on_card("cuMemsetD8_v2", c_uint64(address), 0, c_size_t(size))
            self.on_card("cuStreamSynchronize", None)
        return api().handle(Value(dtype, shape, address))

    def download(self, handle):
        value = api().objects[handle]
        array = np.empty(value.shape, value.dtype)
        if array.nbytes:
            host, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
            self.on_card("cuMemcpyDtoH_v2", host, c_uint64(value.address), size)
        return array

    def wait(self):
        self.on_card("cuStreamSynchronize", self.stream)

    def captured(self, runs):
        """A function that replays these computed runs from a CUDA graph, and waits."""
        graph, runnable = c_void_p(), c_void_p()
        self.on_card("cuStreamBeginCapture_v2", self.stream, _RELAXED)
        for run in runs:
            run.compute()
        self.on_card("cuStreamEndCapture", self.stream, byref(graph))
        self.on_card("cuGraphInstantiateWithFlags", byref(runnable), graph, c_uint64(0))
        self.on_card("cuGraphDestroy", graph)
        self.cleanup.callback(self.on_card, "cuGraphExecDestroy", runnable)

        def replay():
            self.on_card("cuGraphLaunch", runnable, self.stream)
            self.wait()

        return replay

    def close(self):
        self.cleanup.close()


class Operator:
    """One node of ours, which lasts until its card is closed."""

    def __init__(self, card, attributes, input_count, output_types):
        self.card, self.attributes = card, attributes
        self.input_count, self.output_types = input_count, output_types
        self.kernel = c_void_p()
        create = api().operator, None, api().handle(self), ctypes.addressof(self.kernel)
        api().check(self._elsewhere(api().call, "CreateKernelV2", *create))
        card.cleanup.callback(self._elsewhere, api().call, "KernelDestroy", self.kernel)

    def _elsewhere(self, function, *arguments):
        def call():
            result, left = function(*arguments), c_void_p()
            self.card.driver.call("cuCtxGetCurrent", byref(left))
            assert not left.value, "the operator left its context on the thread"
            return result

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(call).result()

    def start(self, inputs):
        """Computes on tensors that are on the card, and does not wait."""
        run = Run(self, inputs)
        self._elsewhere(run.compute)
        return run


class Node(Card):
    """One program alone on a card. Call it with arrays, as the ORT harness's function is called."""

    def __init__(self, program, packed=(), *, device=0):
        super().__init__(device)
        self.program, self._weights = program, [self.upload(array) for array in packed]
        inputs = len(program.inputs + program.weights + program.witnesses)
        output_types = [tensor.dtype for tensor in program.outputs]
        self._operator = Operator(self, operator.encode(program)[1], inputs, output_types)

    def start(self, *values):
        count = len(self.program.inputs)
        return self._operator.start([*values[:count], *self._weights, *values[count:]])

    def compute(self, *values):
        """On values that are on the card. It returns the outputs' without waiting for them."""
        return self.start(*values).results

    def __call__(self, *arrays):
        outputs = self.compute(*map(self.upload, arrays))
        self.wait()
        assert sorted(self.scratch_freed) == sorted(self.scratch_taken), "scratch was not freed"
        return list(map(self.download, outputs))

"""Plays ORT's CUDA provider, so that the direct mode runs wherever there is a driver.

It hands a private copy of our library an API table, and calls the CUDA operator as ORT would: with
device pointers and a non-blocking stream, on a thread that has never touched CUDA.
"""

import ctypes
import itertools
import re
import shutil
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from onnx import helper

from fuseline_kernels import library_path, operator
from fuseline_kernels.cuda.device import Driver

_DECLARATION = (Path(__file__).parents[2] / "kernels" / "native" / "ort" / "api.h").read_text()
_NON_BLOCKING = 1


class OperatorError(Exception):
    pass


@dataclass
class Value:
    dtype: np.dtype
    shape: tuple
    address: int


@dataclass
class Run:
    """An OrtKernelContext."""

    node: "Node"
    inputs: list
    outputs: dict = field(default_factory=dict)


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
        fields = re.findall(r"^  FIELD\([^,]+, (\w+),", _DECLARATION, re.MULTILINE)
        function = c_uint64.from_address((of or self.operator) + 8 * (1 + fields.index(name))).value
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
        program = self.objects[node].program
        _write(out, len(program.inputs + program.weights + program.witnesses))

    def KernelInfo_GetOutputCount(self, node, out):
        _write(out, len(self.objects[node].program.outputs))

    def KernelInfoGetAllocator(self, node, memory_type, out):
        self._describe(node, out)

    def AllocatorGetInfo(self, allocator, out):
        _write(out, allocator)

    def MemoryInfoGetId(self, memory, out):
        _write(out, self.objects[memory].device, c_int)

    def KernelContext_GetInput(self, run, index, out):
        _write(out, self.objects[run].inputs[index])

    def KernelContext_GetOutput(self, run, index, sizes, rank, out):
        run = self.objects[run]
        shape = tuple(c_uint64.from_address(sizes + 8 * axis).value for axis in range(rank))
        run.outputs[index] = run.node.output(index, shape)
        _write(out, run.outputs[index])

    def KernelContext_GetGPUComputeStream(self, run, out):
        _write(out, self.objects[run].node.stream.value)

    def KernelContext_GetAllocator(self, run, memory, out):
        self._describe(memory, out)

    def KernelContext_GetScratchBuffer(self, run, memory, size, out):
        node = self.objects[memory]
        address = node.scratch(size)
        node.scratch_taken.append(address)
        _write(out, address)

    def AllocatorFree(self, allocator, address):
        # The memory really goes when the node does, which is after the stream has used it.
        self.objects[allocator].scratch_freed.append(address)


api = cache(Api)


class Node:
    """One operator on one card. Call it with arrays, as the ORT harness's function is called."""

    def __init__(self, program, packed=(), *, device=0):
        self.program, self.device = program, device
        self.attributes = operator.encode(program)[1]
        self.scratch_taken, self.scratch_freed, self._memory = [], [], []
        self.driver, self._context, self.stream = Driver(), c_void_p(), c_void_p()
        card = self.driver.handle(device)
        self.driver.call("cuDevicePrimaryCtxRetain", byref(self._context), card)
        self.on_card("cuStreamCreate", byref(self.stream), _NON_BLOCKING)
        self._weights = [self.upload(array) for array in packed]
        self._kernel, info = c_void_p(), api().handle(self)
        create = "CreateKernelV2", api().operator, None, info, ctypes.addressof(self._kernel)
        api().check(self._elsewhere(*create))

    def on_card(self, function, *arguments):
        """Leaves no context behind, which would hide a launcher that sets none."""
        self.driver.call("cuCtxPushCurrent_v2", self._context)
        try:
            self.driver.call(function, *arguments)
        finally:
            self.driver.call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _elsewhere(self, name, *arguments):
        def call():
            result, left = api().call(name, *arguments), c_void_p()
            self.driver.call("cuCtxGetCurrent", byref(left))
            assert not left.value, f"{name} left its context on the thread"
            return result

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(call).result()

    def allocate(self, size):
        address = c_uint64()
        if size:
            self.on_card("cuMemAlloc_v2", byref(address), c_size_t(size))
            self._memory.append(address)
        return address.value

    def write(self, address, array):
        if array.nbytes:
            host, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
            self.on_card("cuMemcpyHtoD_v2", c_uint64(address), host, size)
            self.on_card("cuStreamSynchronize", None)  # our stream does not wait for copies

    def upload(self, array, skew=0):
        """`skew` moves the data off the allocation's start, as a caller's own buffer may be."""
        address = self.allocate(array.nbytes + skew) + skew
        self.write(address, array)
        return api().handle(Value(array.dtype, array.shape, address))

    def output(self, slot, shape):
        return self.upload(np.zeros(shape, self.program.outputs[slot].dtype))

    def scratch(self, size):
        return self.allocate(size)

    def download(self, handle):
        value = api().objects[handle]
        array = np.empty(value.shape, value.dtype)
        if array.nbytes:
            host, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
            self.on_card("cuMemcpyDtoH_v2", host, c_uint64(value.address), size)
        return array

    def compute(self, *values):
        """On values that are on the card. It returns the outputs' without waiting for them."""
        count = len(self.program.inputs)
        run = Run(self, [*values[:count], *self._weights, *values[count:]])
        api().check(self._elsewhere("KernelComputeV2", self._kernel, api().handle(run)))
        return [run.outputs[index] for index in sorted(run.outputs)]

    def wait(self):
        self.on_card("cuStreamSynchronize", self.stream)

    def __call__(self, *arrays):
        outputs = self.compute(*map(self.upload, arrays))
        self.wait()
        assert sorted(self.scratch_freed) == sorted(self.scratch_taken), "scratch was not freed"
        return list(map(self.download, outputs))

    def close(self):
        self._elsewhere("KernelDestroy", self._kernel)
        for address in self._memory:
            self.on_card("cuMemFree_v2", address)
        self.on_card("cuStreamDestroy_v2", self.stream)

"""The runtime's calls that ORT's CUDA provider makes, on top of the driver's."""

import ctypes
import struct
import threading

from tests.kernels.cuda.standin.driver import DRIVER
from tests.kernels.cuda.standin.driver.device_calls import attributes
from tests.kernels.cuda.standin.driver.state import write
from tests.kernels.cuda.standin.errors import Code, Refusal, require
from tests.kernels.cuda.standin.memory import on_device

# These differ from the driver's calls only by name.
_AS_THE_DRIVER = {
    "cudaDeviceSynchronize": "cuCtxSynchronize",
    "cudaEventCreateWithFlags": "cuEventCreate",
    "cudaEventDestroy": "cuEventDestroy",
    "cudaEventElapsedTime": "cuEventElapsedTime",
    "cudaEventQuery": "cuEventSynchronize",  # asking lets the work go on
    "cudaEventRecord": "cuEventRecord",
    "cudaEventSynchronize": "cuEventSynchronize",
    "cudaGraphDestroy": "cuGraphDestroy",
    "cudaGraphExecDestroy": "cuGraphExecDestroy",
    "cudaGraphInstantiate": "cuGraphInstantiateWithFlags",
    "cudaGraphLaunch": "cuGraphLaunch",
    "cudaHostAlloc": "cuMemHostAlloc",
    "cudaHostRegister": "cuMemHostRegister",
    "cudaHostUnregister": "cuMemHostUnregister",
    "cudaMemGetInfo": "cuMemGetInfo",
    "cudaStreamBeginCapture": "cuStreamBeginCapture",
    "cudaStreamCreateWithFlags": "cuStreamCreate",
    "cudaStreamDestroy": "cuStreamDestroy",
    "cudaStreamEndCapture": "cuStreamEndCapture",
    "cudaStreamIsCapturing": "cuStreamIsCapturing",
    "cudaStreamQuery": "cuStreamSynchronize",
    "cudaStreamSynchronize": "cuStreamSynchronize",
    "cudaStreamWaitEvent": "cuStreamWaitEvent",
}
_WITHOUT_A_CONTEXT = {
    "cudaDeviceGetAttribute",
    "cudaDriverGetVersion",
    "cudaGetDevice",
    "cudaGetDeviceCount",
    "cudaGetDeviceProperties",
    "cudaRuntimeGetVersion",
    "cudaSetDevice",
    "errorName",
    "errorText",
    "lastError",
}
# By the values of cudaMemcpyKind. The fourth lets the pointers decide.
_COPIES = {1: "cuMemcpyHtoD", 2: "cuMemcpyDtoH", 3: "cuMemcpyDtoD"}
_BY_POINTERS = 4

# CUDA 13's cudaDeviceProp, which Triton's headers lack: each field's offset, format and attribute.
_PROPERTIES_BYTES, _NAME_BYTES, _TOTAL_MEMORY_AT = 1008, 256, 288
_PROPERTIES = {
    "sharedMemPerBlock": (296, "Q", 8),
    "warpSize": (308, "i", 10),
    "maxThreadsPerBlock": (320, "i", 1),
    "maxThreadsDim[0]": (324, "i", 1),
    "maxThreadsDim[1]": (328, "i", 1),
    "maxGridSize[0]": (336, "i", 5),
    "maxGridSize[1]": (340, "i", 6),
    "maxGridSize[2]": (344, "i", 7),
    "major": (360, "i", 75),
    "minor": (364, "i", 76),
    "multiProcessorCount": (384, "i", 16),
    "l2CacheSize": (596, "i", 38),
    "maxThreadsPerMultiProcessor": (604, "i", 39),
    "sharedMemPerMultiprocessor": (624, "Q", 81),
    "sharedMemPerBlockOptin": (672, "Q", 97),
}
_NAMES = {
    code: ctypes.create_string_buffer(f"cudaError{code.runtime_name}".encode()) for code in Code
}
_TEXTS = {code: ctypes.create_string_buffer(code.text.encode()) for code in Code}


class Runtime:
    def __init__(self):
        self.last_errors = {}  # by thread

    def call(self, name, *words):
        try:
            if name not in _WITHOUT_A_CONTEXT and not DRIVER.stack:
                self.cudaSetDevice(0)
            if name in _AS_THE_DRIVER:
                getattr(DRIVER, _AS_THE_DRIVER[name])(*words)
            else:
                getattr(self, name)(*words)
        except Refusal as refusal:
            if refusal.code != Code.NOT_READY:
                self.remember(refusal.code)
            raise

    def remember(self, code):
        self.last_errors[threading.get_native_id()] = code

    def errorName(self, code, text):
        write(text, ctypes.addressof(_NAMES[code]))

    def errorText(self, code, text):
        write(text, ctypes.addressof(_TEXTS[code]))

    def lastError(self, error, forget):
        read = self.last_errors.pop if forget else self.last_errors.get
        write(error, read(threading.get_native_id(), 0), ctypes.c_int)

    def ortKernel(self, name):
        raise Refusal(Code.NO_BINARY_FOR_GPU, ctypes.string_at(name).decode())

    def cudaDriverGetVersion(self, version):
        DRIVER.cuDriverGetVersion(version)

    cudaRuntimeGetVersion = cudaDriverGetVersion

    def cudaGetDeviceCount(self, count):
        DRIVER.cuInit(0)
        DRIVER.cuDeviceGetCount(count)

    def cudaGetDevice(self, device):
        write(device, DRIVER.objects[DRIVER.stack[-1]].device if DRIVER.stack else 0, ctypes.c_int)

    def cudaSetDevice(self, device):
        if not DRIVER.started:
            DRIVER.cuInit(0)
        context = ctypes.c_uint64()
        DRIVER.cuDevicePrimaryCtxRetain(ctypes.addressof(context), device)
        DRIVER.cuCtxSetCurrent(context.value)

    def cudaDeviceGetAttribute(self, value, attribute, device):
        DRIVER.cuDeviceGetAttribute(value, attribute, device)

    def cudaGetDeviceProperties(self, address, device):
        DRIVER.cuInit(0)
        ctypes.memset(address, 0, _PROPERTIES_BYTES)
        DRIVER.cuDeviceGetName(address, _NAME_BYTES, device)
        DRIVER.cuDeviceTotalMem(address + _TOTAL_MEMORY_AT, device)
        properties = (ctypes.c_char * _PROPERTIES_BYTES).from_address(address)
        for offset, form, attribute in _PROPERTIES.values():
            struct.pack_into(form, properties, offset, attributes(device)[attribute])

    def cudaStreamCreate(self, stream):
        DRIVER.cuStreamCreate(stream, 0)

    def cudaEventCreate(self, event):
        DRIVER.cuEventCreate(event, 0)

    def cudaMalloc(self, address, size):
        write(address, 0)
        if size:
            DRIVER.cuMemAlloc(address, size)

    def cudaFree(self, address):
        if address:
            DRIVER.cuMemFree(address)

    def cudaMallocHost(self, address, size):
        DRIVER.cuMemHostAlloc(address, size, 0)

    def cudaFreeHost(self, address):
        if address:
            DRIVER.cuMemFreeHost(address)

    def cudaMemset(self, address, value, size):
        if size:
            DRIVER.cuMemsetD8(address, value & 0xFF, size)

    def cudaMemsetAsync(self, address, value, size, stream):
        if size:
            DRIVER.cuMemsetD8Async(address, value & 0xFF, size, stream)

    def cudaMemcpy(self, target, source, size, kind):
        if size:
            getattr(DRIVER, _copy_call(target, source, kind))(target, source, size)

    def cudaMemcpyAsync(self, target, source, size, kind, stream):
        if size:
            call = getattr(DRIVER, f"{_copy_call(target, source, kind)}Async")
            call(target, source, size, stream)


def _copy_call(target, source, kind):
    if kind == _BY_POINTERS:
        kind = on_device(target) + 2 * on_device(source)
    require(kind in _COPIES, Code.NOT_SUPPORTED, "the stand-in makes no copy within the host")
    return _COPIES[kind]


RUNTIME = Runtime()

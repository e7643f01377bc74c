"""The driver's calls for devices and contexts."""

import ctypes
import os

from fuseline_kernels.cuda.device import DRIVER_VARIABLE
from tests.kernels.cuda.standin import CAPABILITIES
from tests.kernels.cuda.standin.card import MEMORY_BYTES, Card
from tests.kernels.cuda.standin.driver.state import DriverState, write
from tests.kernels.cuda.standin.errors import Code, require
from tests.kernels.cuda.standin.streams import Context

# From the table of compute capabilities in NVIDIA's programming guide.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
_MULTIPROCESSORS = {75: 40, 80: 108, 86: 72, 89: 58, 90: 132, 100: 148, 120: 170}
GRID = (2**31 - 1, 65535, 65535)


def attributes(device):
    """By the values of CUdevice_attribute, which the runtime's enumeration shares."""
    sm, card = _capability(device), Card.in_force()
    shared = SHARED_KIB[sm] * 1024
    return {
        1: 1024,  # threads in a block
        **dict(zip((5, 6, 7), GRID, strict=True)),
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


class DeviceCalls(DriverState):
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

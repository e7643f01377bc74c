"""Facts about a card, from the CUDA driver."""

import ctypes
import os
from dataclasses import dataclass

from fuseline_kernels.cuda.limits import DeviceLimits
from fuseline_kernels.support import Unavailable

# Names the driver's library where the loader would not find it. The launcher reads it too.
DRIVER_VARIABLE = "FUSELINE_CUDA_DRIVER"

# Values of CUdevice_attribute.
_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_BYTES = 16, 75, 76, 97


class Driver:
    def __init__(self) -> None:
        name = os.environ.get(DRIVER_VARIABLE) or "libcuda.so.1"
        try:
            self._library = ctypes.CDLL(name)
        except OSError as error:
            raise Unavailable(
                f"the NVIDIA driver could not be loaded ({error}); install it, and in a container"
                " pass the GPU through"
            ) from error
        self.call("cuInit", 0)

    def call(self, function: str, *arguments: object) -> None:
        if not hasattr(self._library, function):
            raise Unavailable(f"{self._library._name} is not a CUDA driver: it lacks {function}")
        if status := getattr(self._library, function)(*arguments):
            text = ctypes.c_char_p(b"unknown error")
            self._library.cuGetErrorString(status, ctypes.byref(text))
            cause = (text.value or b"unknown error").decode()
            raise Unavailable(f"{function} failed: {cause} (CUDA error {status}); see nvidia-smi")

    def integer(self, function: str, *arguments: object) -> int:
        """Calls a function whose first parameter receives an int."""
        result = ctypes.c_int()
        self.call(function, ctypes.byref(result), *arguments)
        return result.value

    def handle(self, index: int) -> int:
        count = self.integer("cuDeviceGetCount")
        if not 0 <= index < count:
            raise Unavailable(f"there is no device cuda:{index}; the driver sees {count}")
        return self.integer("cuDeviceGet", index)

    def make_current(self, index: int) -> None:
        """Makes the card the calling thread's current device, as cudaSetDevice does."""
        context = ctypes.c_void_p()
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self.handle(index))
        self.call("cuCtxSetCurrent", context)


@dataclass(frozen=True)
class Card:
    model: str
    limits: DeviceLimits


def describe(driver: Driver, index: int) -> Card:
    """Reads a card's model and limits. It creates no context, so it takes no device memory."""
    device = driver.handle(index)
    model = ctypes.create_string_buffer(256)
    driver.call("cuDeviceGetName", model, len(model), device)
    major, minor, shared_bytes, multiprocessors = (
        driver.integer("cuDeviceGetAttribute", attribute, device)
        for attribute in (_MAJOR, _MINOR, _SHARED_BYTES, _MULTIPROCESSORS)
    )
    return Card(
        model.value.decode(), DeviceLimits(10 * major + minor, shared_bytes, multiprocessors)
    )

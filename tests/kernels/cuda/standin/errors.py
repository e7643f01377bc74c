"""CUDA's error codes, which the driver and the runtime number alike, and their texts."""

from enum import IntEnum


class Code(IntEnum):
    def __new__(cls, number, runtime_name, text):
        code = int.__new__(cls, number)
        code._value_, code.runtime_name, code.text = number, runtime_name, text
        return code

    INVALID_VALUE = 1, "InvalidValue", "invalid argument"
    OUT_OF_MEMORY = 2, "MemoryAllocation", "out of memory"
    NOT_INITIALIZED = 3, "InitializationError", "initialization error"
    NO_DEVICE = 100, "NoDevice", "no CUDA-capable device is detected"
    INVALID_DEVICE = 101, "InvalidDevice", "invalid device ordinal"
    INVALID_IMAGE = 200, "InvalidKernelImage", "device kernel image is invalid"
    INVALID_CONTEXT = 201, "DeviceUninitialized", "invalid device context"
    NO_BINARY_FOR_GPU = (
        209,
        "NoKernelImageForDevice",
        "no kernel image is available for execution on the device",
    )
    INVALID_HANDLE = 400, "InvalidResourceHandle", "invalid resource handle"
    ILLEGAL_STATE = 401, "IllegalState", "the operation cannot be performed in the present state"
    NOT_FOUND = 500, "SymbolNotFound", "named symbol not found"
    NOT_READY = 600, "NotReady", "device not ready"
    ILLEGAL_ADDRESS = 700, "IllegalAddress", "an illegal memory access was encountered"
    LAUNCH_OUT_OF_RESOURCES = 701, "LaunchOutOfResources", "too many resources requested for launch"
    MISALIGNED_ADDRESS = 716, "MisalignedAddress", "misaligned address"
    LAUNCH_FAILED = 719, "LaunchFailure", "unspecified launch failure"
    NOT_SUPPORTED = 801, "NotSupported", "operation not supported"
    STREAM_CAPTURE_UNSUPPORTED = (
        900,
        "StreamCaptureUnsupported",
        "operation not permitted when stream is capturing",
    )
    STREAM_CAPTURE_INVALIDATED = (
        901,
        "StreamCaptureInvalidated",
        "operation failed due to a previous error during capture",
    )
    STREAM_CAPTURE_WRONG_THREAD = (
        908,
        "StreamCaptureWrongThread",
        "attempt to terminate a thread-local capture sequence from another thread",
    )


class Refusal(Exception):
    def __init__(self, code, detail):
        super().__init__(f"{code.name}: {detail}")
        self.code, self.detail = code, detail


def require(condition, code, detail):
    if not condition:
        raise Refusal(code, detail)

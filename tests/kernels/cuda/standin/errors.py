"""The driver's error codes."""

from enum import IntEnum


class Code(IntEnum):
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    ILLEGAL_ADDRESS = 700
    LAUNCH_OUT_OF_RESOURCES = 701
    MISALIGNED_ADDRESS = 716
    LAUNCH_FAILED = 719
    STREAM_CAPTURE_UNSUPPORTED = 900


class Refusal(Exception):
    def __init__(self, code, detail):
        super().__init__(f"{code.name}: {detail}")
        self.code, self.detail = code, detail


def require(condition, code, detail):
    if not condition:
        raise Refusal(code, detail)

"""Receives each call of the native libraries, and turns a refusal into its error code."""

import ctypes
import threading
import traceback

from tests.kernels.cuda.standin.card import record
from tests.kernels.cuda.standin.driver import DRIVER
from tests.kernels.cuda.standin.driver.state import write
from tests.kernels.cuda.standin.errors import Code, Refusal, require
from tests.kernels.cuda.standin.runtime import RUNTIME

_LOCK = threading.RLock()


def _call(name, words):
    if name == "unsupported":
        missing = ctypes.string_at(words[0]).decode()
        if missing.startswith("cuda"):
            RUNTIME.remember(Code.NOT_SUPPORTED)
        raise Refusal(Code.NOT_SUPPORTED, f"the stand-in lacks {missing}")
    if not hasattr(DRIVER, name):
        RUNTIME.call(name, *words)
        return
    DRIVER.calls.append(name)
    needs_init = name not in ("cuInit", "cuGetErrorString")
    require(DRIVER.started or not needs_init, Code.NOT_INITIALIZED, "no cuInit")
    getattr(DRIVER, name)(*words)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int)
def _dispatch(name, words, count):
    with _LOCK:
        name = name.decode().removesuffix("_v2")
        try:
            _call(name, words[:count])
            return 0
        except Refusal as error:
            code, detail = error.code, error.detail
        except BaseException:  # ctypes would print it, and report success
            code, detail = Code.LAUNCH_FAILED, traceback.format_exc(limit=-4)
        text = f"{code.text}; {code.name}: {detail}"
        DRIVER.texts[code] = ctypes.create_string_buffer(text.encode())
        record("refusals", f"{name}: {code.name}: {detail}")
        return code


def connect(slot):
    """The library calls this, once, with the address of its pointer to `_dispatch`."""
    write(slot, ctypes.cast(_dispatch, ctypes.c_void_p).value)

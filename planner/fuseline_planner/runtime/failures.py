"""Reads ONNX Runtime's errors: what kind each is, and the sentence in it."""

import re
from pathlib import Path
from typing import Literal, TypeAlias

from fuseline_planner.contract.errors import DeviceLost, OutOfMemory, Terminated

Cause: TypeAlias = Literal["guard", "execution"]

_GUARD = "fuseline guard: "
_OUT_OF_MEMORY = re.compile(
    r"Failed to allocate|bad_alloc|bad allocation|out.of.memory|ALLOC_FAILED"
    r"|CUDA (error|failure) 2\b"
    r"|size overflowed|SafeIntOnOverflow|tensor would require more than",  # too large to try
    re.IGNORECASE,
)
_OVER_LIMIT = "Available memory of"  # from ONNX Runtime's arena; only a card's has a limit
# After any of these, every later call on the CUDA context fails too.
_STICKY = re.compile(
    r"illegal.(memory access|address|instruction)|misaligned.address|launch.fail(ure|ed)"
    r"|device-side assert|CUDA_ERROR_ASSERT"
    r"|CUDA (error|failure) (226|700|702|710|71[4-9]|721|810|911)\b",  # as cuda.h marks them
    re.IGNORECASE,
)
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"| ; GPU=-?\d+ ; hostname=.*"
    r"|Load model from .*? failed: ?"
    r"|\S+\.(?:cc|cpp|cu|h):\d+ [^()]*::[^()]*\(.*?\)(?: const)?(?: \[with .*?\])? "
    r"|\S+\.(?:cc|cpp|cu|h):\d+ (?:\w+ )?"
)
_NODE = re.compile(
    r"Non-zero status code returned while running (\S+) node\. Name:('.*?') Status Message: "
)


class SessionFailure(Exception):
    """A model did not load or run. The message holds no path."""

    def __init__(self, message: str, cause: Cause) -> None:
        super().__init__(message)
        self.cause: Cause = cause


class OverDeviceLimit(OutOfMemory):
    """The session would exceed its own limit on the card's memory."""


class DeviceFull(OutOfMemory):
    """The card has too little free memory."""


def translate(error: Exception, model: Path) -> Exception:
    text = str(error)
    # A node's name may hold any words, so only what follows the last one is evidence.
    evidence = text.rpartition("Status Message: ")[2]
    if "terminate flag" in evidence:
        return Terminated("the run was stopped before it finished")
    if _OVER_LIMIT in evidence:
        return OverDeviceLimit(
            "the tensors exceed the limit on device memory; send a smaller batch"
        )
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(evidence):
        return OutOfMemory("the tensors do not fit in memory; send a smaller batch")
    if _GUARD in evidence:
        return SessionFailure(evidence.partition(_GUARD)[2].strip(), "guard")
    sentence = _NODE.sub(r"\1 node \2: ", _NOISE.sub("", " ".join(text.split())))
    sentence = sentence.replace(" node '': ", " node: ")
    for folder in (model.resolve().parent, model.absolute().parent):
        if folder != folder.parent:
            sentence = sentence.replace(f"{folder}/", "")
    if "cuda" in evidence.lower() and _STICKY.search(evidence):
        return DeviceLost(sentence)
    return SessionFailure(sentence[:600].rstrip(". "), "execution")

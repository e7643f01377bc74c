"""The one place that imports ONNX Runtime, so that its telemetry is off before it loads."""

import os
from functools import cache

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, on import

import onnxruntime as ort

__all__ = ["load_cuda_libraries", "ort"]

_ERRORS_ONLY = 3


@cache
def load_cuda_libraries() -> None:
    ort.set_default_logger_severity(_ERRORS_ONLY)  # or each session warns of missing plugins
    ort.preload_dlls()

"""Finds out whether ONNX Runtime's CUDA provider can use a card."""

from fuseline_planner.runtime.sessions import (
    CudaUnavailable,
    Session,
    SessionSettings,
    has_cuda_provider,
)

# y = Identity(x) on one float, at opset 13. Workers do without the onnx package.
_IDENTITY = (
    b'\x08\x07:(\n\x10\n\x01x\x12\x01y"\x08IdentityZ\t\n\x01x\x12\x04\n\x02\x08\x01'
    b"b\t\n\x01y\x12\x04\n\x02\x08\x01B\x02\x10\r"
)


def cuda_provider_problem(device: int = 0) -> str | None:
    """Why ONNX Runtime can't use the device, with the remedy; None if it can."""
    if not has_cuda_provider():
        return "this ONNX Runtime has no CUDA provider; install onnxruntime-gpu in its place"
    remedy = "check the NVIDIA driver, and install fuseline[cuda] for the CUDA libraries"
    try:
        Session(_IDENTITY, SessionSettings(provider="cuda", device=device, threads=1))
    except CudaUnavailable as error:
        return f"{error}; {remedy}"
    except Exception as error:
        return f"ONNX Runtime's CUDA provider failed ({error}); {remedy}"
    return None

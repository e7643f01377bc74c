"""Finds out what ONNX Runtime's CUDA provider can do on a card, and what it was given to do."""

from functools import cache

import numpy as np

from fuseline_kernels import operator
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import (
    AssignedNode,
    CudaUnavailable,
    Session,
    SessionSettings,
    has_cuda_provider,
)

# Nodes to try, by the library whose code they run.
TRIALS = {
    "ort_kernels": "s = Softmax(x)  t = Transpose<perm = [0, 1, 3, 2]>(x)  y = Add(s, t)",
    "cublas": "y = MatMul(x, x)",
    "cudnn": "y = Conv<pads = [2, 2, 2, 2]>(x, x)",
}
_SHAPE = (2, 3, 8, 8)
_ALLOWED = 1e-4  # relative L2, in fp32

# On a card these relabel memory, copy it or choose a branch, so they need no machine code.
_WITHOUT_KERNEL = frozenset(
    {"Flatten", "Identity", "If", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"}
)


class WrongResult(Exception):
    """Operators ran on the card without an error, and did not give the CPU's result."""


def cuda_provider_problem(device: int = 0) -> str | None:
    """Why ONNX Runtime can't use the device at all, with the remedy; None if it can."""
    if not has_cuda_provider():
        return "this ONNX Runtime has no CUDA provider; install onnxruntime-gpu in its place"
    remedy = "check the NVIDIA driver, and install fuseline[cuda] for the CUDA libraries"
    try:
        Session(_model("y = Identity(x)"), _on_card(device))
    except CudaUnavailable as error:
        return f"{error}; {remedy}"
    except Exception as error:
        return f"ONNX Runtime's CUDA provider failed ({error}); {remedy}"
    return None


@cache
def ort_kernel_problem(device: int = 0) -> str | None:
    """Why ONNX Runtime's own kernels can't be used on a device where its provider starts.

    Its wheel has machine code for some architectures only. cuDNN is left out, because most models
    do without it.
    """
    try:
        for library in ("ort_kernels", "cublas"):
            compare_with_cpu(library, device)
    except (SessionFailure, WrongResult) as failure:
        return str(failure)
    return None


def compare_with_cpu(library: str, device: int) -> float:
    """The relative error of a trial on the card. Raises `WrongResult`, or what a session does."""
    model = _model(TRIALS[library])
    feeds = {"x": np.random.default_rng(0).random(_SHAPE, np.float32)}
    expected = Session(model, SessionSettings(threads=1).literal()).run(feeds)["y"]
    actual = Session(model, _on_card(device)).run(feeds)["y"].astype(float)
    with np.errstate(all="ignore"):
        error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    if not error <= _ALLOWED:
        raise WrongResult(f"a result on the card differs from the CPU's by {error:.1e}")
    return error


def staged_nodes(session: Session) -> list[str]:
    """Our CUDA nodes that ONNX Runtime gave to the CPU, where each run would copy and wait."""
    ours = (operator.DOMAIN, operator.OP_TYPES["cuda"])
    nodes = session.assigned_nodes()
    return [n.name for n in nodes if (n.domain, n.op_type) == ours and n.provider == "cpu"]


def nodes_on_ort_kernels(session: Session) -> list[AssignedNode]:
    """The nodes that need one of ONNX Runtime's own kernels on the card."""
    return [
        node
        for node in session.assigned_nodes()
        if node.provider == "cuda"
        and node.domain != operator.DOMAIN
        and node.op_type not in _WITHOUT_KERNEL
    ]


def must_be_staged(session: Session, settings: SessionSettings) -> bool:
    """Cut out of its model, a kernel may have nodes at its edges that this card can't run."""
    return settings.source_on_cpu and bool(nodes_on_ort_kernels(session))


def _on_card(device: int) -> SessionSettings:
    return SessionSettings(provider="cuda", device=device, threads=1).literal()


def _model(nodes: str) -> bytes:
    import onnx.parser  # late: workers do without it

    header = '<ir_version: 8, opset_import: ["" : 17]>'
    ports = f"(float{list(_SHAPE)} x) => (float[?, ?, ?, ?] y)"
    return bytes(onnx.parser.parse_model(f"{header} g {ports} {{ {nodes} }}").SerializeToString())

"""Chooses how ONNX Runtime is set up for a build, from the back end and the client's options."""

from fuseline_kernels.backend import Backend
from fuseline_planner.contract.options import Options
from fuseline_planner.runtime.cuda_provider import ort_kernel_problem
from fuseline_planner.runtime.sessions import SessionSettings
from fuseline_planner.verification.tolerance import TF32


def settings_for(backend: Backend, options: Options, threads: int) -> SessionSettings:
    on_device = backend.kind == "cuda" and backend.mode != "staged"
    # With TF32 on, its error would pass for the source's own noise and excuse the tolerance.
    is_strict = options.tolerance is not None and options.tolerance < TF32.tolerance
    has_card = on_device and backend.mode == "direct"
    return SessionSettings(
        provider="cuda" if on_device else "cpu",
        device=backend.device,
        threads=threads,
        tf32=on_device and options.precision != "fp32" and not is_strict,
        source_on_cpu=has_card and ort_kernel_problem(backend.device) is not None,
        deterministic=options.require_deterministic,
        shares_cores=True,
    )

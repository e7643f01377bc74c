"""The child that finds out which device works, so that the service never loads a driver."""

from fuseline_kernels.support import Unavailable
from fuseline_planner.contract.errors import DeviceLost, OutOfMemory
from fuseline_service.building.doctor import installation
from fuseline_service.building.messages import DeviceInfo, ProbeJob
from fuseline_service.errors import ServiceError
from fuseline_service.processes.parent import Parent


def _open(name: str, threads: int, reason: str) -> DeviceInfo:
    from fuseline_kernels.targets import select
    from fuseline_planner.caching.keys import target_key

    backend, problem = select(name), None
    if backend.kind == "cuda":
        name = f"cuda:{backend.device}"
        if problem := _ort_kernel_problem(backend.device):
            reason += f"; {problem}, so a model that needs them will be refused"
    key = target_key(backend, threads, source_on_cpu=problem is not None)
    return DeviceInfo(name, backend.kind, backend.device, backend.hardware, key, reason)


def _ort_kernel_problem(index: int) -> str | None:
    """Raises `Unavailable` unless the card runs ONNX Runtime's kernels, or ours, or both."""
    from fuseline_planner.runtime.cuda_provider import ort_kernel_problem

    problem = None
    try:
        installation.provider(index)
        if cause := ort_kernel_problem(index):
            problem = f"ONNX Runtime's own kernels do not run on this card ({cause})"
            installation.card(index)
            installation.triton()
    except installation.Missing as missing:
        obstacles = ", and ".join(filter(None, [problem, str(missing)]))
        raise Unavailable(f"{obstacles}; {missing.remedy}") from None
    except (DeviceLost, OutOfMemory) as failure:
        raise Unavailable(f"a small model failed on it ({failure}); see nvidia-smi") from None
    return problem


def _choose(probe: ProbeJob) -> DeviceInfo:
    try:
        if probe.device != "auto":
            return _open(probe.device, probe.threads, "it was asked for")
        try:
            return _open("cuda", probe.threads, "a GPU and the CUDA provider work here")
        except Unavailable as obstacle:
            return _open("cpu", probe.threads, f"CUDA is not available: {obstacle}")
    except Unavailable as obstacle:
        message = f"the device {probe.device!r} can't be used: {obstacle}"
        raise ServiceError("device_unavailable", message) from None


def main() -> None:
    Parent().do_job(ProbeJob, _choose)


if __name__ == "__main__":
    main()

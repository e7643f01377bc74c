"""The child that finds out which device works, so that the service never loads a driver."""

from fuseline_kernels.support import Unavailable
from fuseline_service.building.doctor import installation
from fuseline_service.building.messages import DeviceInfo, ProbeJob
from fuseline_service.errors import ServiceError
from fuseline_service.processes.parent import Parent


def _open(name: str, threads: int, reason: str) -> DeviceInfo:
    from fuseline_kernels.targets import select
    from fuseline_planner.caching.keys import target_key

    backend = select(name)
    if backend.kind == "cuda":
        try:
            installation.provider(backend.device)
        except installation.Missing as missing:
            raise Unavailable(f"{missing}; {missing.remedy}") from None
        name = f"cuda:{backend.device}"
    key = target_key(backend, threads)
    return DeviceInfo(name, backend.kind, backend.device, backend.hardware, key, reason)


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

"""The child that runs the checks, in order, each only if what it needs is there."""

import contextlib
import io
from collections.abc import Callable
from functools import partial

from fuseline_kernels.backend import Backend, Precision
from fuseline_service.building.doctor import installation
from fuseline_service.building.doctor.installation import REINSTALL, Missing
from fuseline_service.building.doctor.messages import (
    ChecksFinished,
    CheckStarted,
    DoctorJob,
    Finding,
)
from fuseline_service.processes.parent import Parent

_DEFECT = "report it; until then, a model that needs this kernel falls back to ONNX Runtime"
_CUDA_PRECISIONS: tuple[Precision, ...] = ("auto", "fp32", "fp16", "bf16")


class _Checks:
    def __init__(self, parent: Parent, job: DoctorJob) -> None:
        self._parent, self._device, self._known = parent, job.device, job.known

    def passes(self, name: str, check: Callable[[], str], remedy: str) -> bool:
        if name not in self._known:
            self._parent.send(CheckStarted(name, remedy))
            try:
                finding = Finding(name, "ok", check())
            except Missing as lack:
                finding = Finding(name, "missing", str(lack), lack.remedy)
            except Exception as error:
                finding = Finding(name, "failed", str(error) or repr(error), remedy)
            self._known[name] = finding.status
            self._parent.send(finding)
        return self._known[name] == "ok"

    def run(self) -> None:
        runs_kernels = all(
            [
                self.passes("onnxruntime", installation.runtime, REINSTALL),
                self.passes("onnx", installation.onnx_packages, REINSTALL),
                self.passes("native_library", installation.native_library, REINSTALL),
            ]
        )
        if runs_kernels:
            from fuseline_kernels.targets import select

            self._kernels(select("cpu"), ("fp32",))
        if self._device != "cpu":
            self._cuda(int(self._device.partition(":")[2] or 0), runs_kernels)

    def _cuda(self, index: int, runs_kernels: bool) -> None:
        see_driver = "check that nvidia-smi works, and that the card is free"
        has_driver = self.passes("driver", installation.driver, see_driver)
        has_card = has_driver and self.passes("card", partial(installation.card, index), see_driver)
        has_triton = self.passes("triton", installation.triton, installation.ADD_CUDA)
        if not (has_driver and runs_kernels):
            return
        provider = partial(installation.provider, index)
        has_provider = self.passes("provider", provider, installation.ADD_CUDA)
        self.passes("cuda_libraries", installation.cuda_libraries, installation.ADD_CUDA)
        if has_provider:
            for library, remedy in installation.OPERATOR_REMEDIES.items():
                self.passes(library, partial(installation.operators, library, index), remedy)
        if has_card and has_triton:
            from fuseline_kernels.targets import select

            self._kernels(select(f"cuda:{index}", staged=not has_provider), _CUDA_PRECISIONS)

    def _kernels(self, backend: Backend, precisions: tuple[Precision, ...]) -> None:
        from fuseline_service.building.doctor import kernels

        trials = [t for t in kernels.trials(backend, precisions) if t.name not in self._known]
        backend.prepare((trial.problem, trial.candidate) for trial in trials)
        for trial in trials:
            self.passes(trial.name, trial.run, _DEFECT)


def _check(job: DoctorJob, parent: Parent) -> ChecksFinished:
    # ONNX Runtime prints a line for each library that it misses, which a finding says better.
    with contextlib.redirect_stdout(io.StringIO()):
        _Checks(parent, job).run()
    return ChecksFinished()


def main() -> None:
    parent = Parent()
    parent.do_job(DoctorJob, lambda job: _check(job, parent))


if __name__ == "__main__":
    main()

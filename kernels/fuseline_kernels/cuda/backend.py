"""Turns a kernel's template and its cubins into a program."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any, Literal

from fuseline_kernels.backend import Backend, Candidate, Precision
from fuseline_kernels.cuda.compiler import Compiler, require_triton
from fuseline_kernels.cuda.device import Card, Driver, describe
from fuseline_kernels.cuda.limits import architecture
from fuseline_kernels.cuda.specialization import Specialization
from fuseline_kernels.cuda.templates.template import KernelTemplate, Schedule
from fuseline_kernels.extents import Extent, Guard, maximum, symbols
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.program import Bucket, Program
from fuseline_kernels.registry import KernelRegistry
from fuseline_kernels.support import SupportError, Unavailable
from fuseline_kernels.tensors import Array

# A specialization names its architecture, so all back ends of a process can share their cubins.
_COMPILER = Compiler()


def _guards(schedules: Iterable[Schedule]) -> tuple[Guard, ...]:
    """The guards that depend on the request. Raises `Unavailable` if a constant one fails."""
    guards = [guard for each in schedules for call in each.calls for guard in call.guards()]
    for guard in guards:
        if not symbols(guard.left) and not guard.holds({}):
            raise Unavailable(f"the problem is too large for the kernel, which needs {guard}")
    return tuple(guard for guard in dict.fromkeys(guards) if symbols(guard.left))


class CudaBackend(Backend):
    kind = "cuda"

    def __init__(
        self, card: Card, mode: Literal["direct", "staged", "offline"], device: int = 0
    ) -> None:
        self.limits = card.limits
        self.name = f"sm_{card.limits.capability}"
        self.hardware = card.model
        self.mode = mode
        self.device = device
        self._registry = KernelRegistry[KernelTemplate[Any]]("cuda", card.limits.capability)

    def template(self, problem: Problem, candidate: Candidate) -> KernelTemplate[Any]:
        kernel = self._registry.kernel(problem, candidate)
        return kernel(candidate.kernel, problem, candidate.precision, self.limits)

    def _schedules(self, problem: Problem, candidate: Candidate) -> list[Schedule]:
        return self.template(problem, candidate).schedules(candidate)

    def _sources(self, work: Iterable[tuple[Problem, Candidate]]) -> Iterator[Specialization]:
        for problem, candidate in work:
            with contextlib.suppress(SupportError):  # `build` reports it
                for schedule in self._schedules(problem, candidate):
                    for call in schedule.calls:
                        yield call.specialization(self.limits.capability)

    def candidates(self, problem: Problem, precision: Precision) -> tuple[Candidate, ...]:
        architecture(self.limits.capability)
        require_triton()

        def offer(name: str, kernel: type[KernelTemplate[Any]]) -> tuple[Candidate, ...]:
            template = kernel(name, problem, precision, self.limits)
            candidates = template.candidates()
            _guards(template.schedules(candidates[0]))
            return candidates

        return self._registry.candidates(problem, offer)

    def bucket_limits(self, problem: Problem, candidate: Candidate) -> tuple[int | None, ...]:
        return self.template(problem, candidate).bucket_limits()

    def workspace_bytes(self, problem: Problem, candidate: Candidate) -> Extent:
        needs = [sum(schedule.buffers) for schedule in self._schedules(problem, candidate)]
        return reduce(maximum, needs)

    def prepare(self, work: Iterable[tuple[Problem, Candidate]]) -> None:
        _COMPILER.prepare(self._sources(work))

    def export_code(self, work: Iterable[tuple[Problem, Candidate]]) -> bytes:
        return _COMPILER.export(self._sources(work))

    def preload_code(self, code: bytes) -> None:
        _COMPILER.preload(code)

    def build(self, problem: Problem, candidate: Candidate) -> Program:
        template = self.template(problem, candidate)
        schedules = template.schedules(candidate)
        guards = _guards(schedules)
        self.prepare([(problem, candidate)])
        return Program(
            backend="cuda",
            inputs=template.inputs,
            outputs=template.outputs,
            weights=template.weights,
            buckets=tuple(map(self._bucket, schedules)),
            rows=template.rows,
            guards=guards,
            updated=problem.updated_inputs(),
        )

    def _bucket(self, schedule: Schedule) -> Bucket:
        launches = []
        for call in schedule.calls:
            cubin = _COMPILER.cubin(call.specialization(self.limits.capability))
            if cubin.shared_bytes > self.limits.shared_bytes:
                raise Unavailable(
                    f"{cubin.source.entry} needs {cubin.shared_bytes} bytes of shared memory, and"
                    f" {self.name} has {self.limits.shared_bytes}"
                )
            launches.append(call.launch(cubin))
        return Bucket(tuple(launches), tuple(schedule.buffers), schedule.max_rows)

    def pack(self, problem: Problem, candidate: Candidate, weights: Weights) -> tuple[Array, ...]:
        return self.template(problem, candidate).pack(weights)


def open_device(index: int = 0, *, staged: bool = False) -> Backend:
    """An unsupported card opens too: its back end declines every problem, so ORT runs them all.

    Staged kernels run on the current device of the thread that creates their session, so `staged`
    makes this card the calling thread's.
    """
    driver = Driver()
    card = describe(driver, index)
    if staged:
        driver.make_current(index)
    return CudaBackend(card, "staged" if staged else "direct", index)


def offline(capability: int) -> Backend:
    require_triton()
    return CudaBackend(Card(f"sm_{capability}", architecture(capability)), "offline")

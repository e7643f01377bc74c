"""Which kernels a back end has for a problem, as build.toml lists them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Generic, Literal, TypeVar, cast

from fuseline_kernels import manifest
from fuseline_kernels.backend import Candidate
from fuseline_kernels.problems.problem import Problem
from fuseline_kernels.support import InvalidConfig, SupportError, Unavailable

T = TypeVar("T")


def problem_name(problem: Problem) -> str:
    """What build.toml calls problems of this kind."""
    return re.sub(r"(?<!^)(?=[A-Z])", "_", type(problem).__name__).lower()


@dataclass(frozen=True)
class KernelRegistry(Generic[T]):
    """One target's kernels. `T` is the back end's base class for their implementations."""

    backend: Literal["cpu", "cuda"]
    capability: int | None = None  # the compute capability, for a CUDA target

    def kernels(self, problem: Problem) -> dict[str, type[T]]:
        """The kernels by name, the preferred one first. Raises `Unavailable` if there is none."""
        kind = problem_name(problem)
        listed = {
            name: entry
            for name, entry in manifest.load().kernels.items()
            if (entry.backend, entry.problem) == (self.backend, kind)
        }
        usable = {
            name: cast(type[T], resolve_name(entry.implementation))
            for name, entry in listed.items()
            if not entry.capabilities or self.capability in entry.capabilities
        }
        if not usable:
            where = f" on sm_{self.capability}" if listed else ""
            raise Unavailable(f"There is no {self.backend.upper()} kernel for {kind}{where}.")
        return usable

    def kernel(self, problem: Problem, candidate: Candidate) -> type[T]:
        kernels = self.kernels(problem)
        if candidate.kernel not in kernels:
            raise InvalidConfig(f"the problem needs {' or '.join(kernels)}, not {candidate.kernel}")
        return kernels[candidate.kernel]

    def candidates(
        self, problem: Problem, offer: Callable[[str, type[T]], Iterable[Candidate]]
    ) -> tuple[Candidate, ...]:
        """What each kernel offers. If they all decline, the preferred one's refusal is raised."""
        found: list[Candidate] = []
        refusals: list[SupportError] = []
        for name, kernel in self.kernels(problem).items():
            try:
                found += offer(name, kernel)
            except SupportError as refusal:
                refusals.append(refusal)
        if not found:
            raise refusals[0]
        return tuple(found)

"""First decisions, from the client's options and from what the back end supports."""

from dataclasses import dataclass, field

from fuseline_kernels.backend import Backend, Candidate, Precision
from fuseline_kernels.extents import evaluate
from fuseline_kernels.problems.problem import Problem
from fuseline_kernels.support import SupportError
from fuseline_kernels.tensors import Sizes
from fuseline_planner.contract.options import Options
from fuseline_planner.decisions.decision import Decision, Decisions, by_signature, work
from fuseline_planner.decisions.precision import first_precision
from fuseline_planner.partition.partitions import Partition


class _RuledOut(Exception):
    """The back end has kernels for the problem, and the options allow none of them."""


@dataclass(frozen=True)
class Policy:
    backend: Backend
    options: Options
    sizes: Sizes  # the large ones of tuning, at which workspace is counted
    # The kernels that lowering has used beside the chosen ones, for the plan cache to keep too.
    conversions: dict[Problem, Candidate] = field(default_factory=dict, compare=False)

    def decide(self, partition: Partition, precision: Precision | None = None) -> Decision:
        if partition.defect:
            return Decision.declined("execution", partition.defect)
        if partition.engine == "portable":
            return Decision("analyzed", note=partition.note)
        if partition.engine in self.options.disabled_engines:
            return Decision.declined("policy", f"disabled_engines lists {partition.engine}")
        if self.backend.kind in partition.inherited_on:
            return Decision("inherited", note=partition.note)
        if not partition.calls:
            return Decision.declined("unavailable", partition.unsupported or "there is no kernel")
        if partition.recomputed and not self.options.allow_recompute:
            return Decision.declined(
                "policy",
                f"'{partition.recomputed[0].name}' is needed outside the partition, the kernel "
                "can't save it, and allow_recompute is false",
            )
        wanted = precision or first_precision(partition, self.options.precision)
        try:
            defaults = tuple(self.allowed(call.problem, wanted)[0] for call in partition.calls)
        except SupportError as refusal:
            return Decision.declined(refusal.code, str(refusal))
        except _RuledOut as refusal:
            return Decision.declined("policy", str(refusal))
        return Decision("applied", defaults, wanted)

    def allowed(self, problem: Problem, precision: Precision) -> list[Candidate]:
        """The back end's candidates that the options allow, the default first."""
        found = list(self.backend.candidates(problem, precision))
        if self.options.require_deterministic:
            found = [candidate for candidate in found if candidate.deterministic]
            if not found:
                raise _RuledOut("no kernel is deterministic, and require_deterministic is true")
        if limit := self.options.max_workspace_bytes:
            needs = {candidate: self.workspace_bytes(problem, candidate) for candidate in found}
            found = [candidate for candidate, need in needs.items() if need <= limit]
            if not found:
                raise _RuledOut(
                    f"the kernel needs {min(needs.values())} bytes of workspace, "
                    f"and max_workspace_bytes is {limit}"
                )
        return found

    def workspace_bytes(self, problem: Problem, candidate: Candidate) -> int:
        return max(0, evaluate(self.backend.workspace_bytes(problem, candidate), self.sizes))


def compiled(decisions: Decisions, backend: Backend) -> Decisions:
    """Build every chosen kernel. The partitions of one that does not build fall back."""
    backend.prepare(work(decisions))
    result = dict(decisions)
    for group in by_signature(decisions):
        try:
            for call, candidate in zip(group[0].calls, decisions[group[0]].candidates, strict=True):
                backend.build(call.problem, candidate)
        except SupportError as refusal:
            result |= dict.fromkeys(group, Decision.declined(refusal.code, str(refusal)))
    return result

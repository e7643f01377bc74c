"""The test suite's own checks, on this machine's driver."""

import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from benchmarks.card.jobs import Result
from benchmarks.card.machine import Machine
from benchmarks.card.rows import ROWS
from fuseline_kernels.backend import Candidate, Precision
from fuseline_kernels.program import Program
from fuseline_kernels.tensors import Array
from fuseline_planner.contract.plan import Plan
from tests.kernels.cases import Case
from tests.kernels.cuda.cases import CASES
from tests.kernels.cuda.checking import check, everywhere, load_in_ort
from tests.kernels.cuda.exports import FIXTURES, feeds_for
from tests.kernels.cuda.host import Node
from tests.planner.building import Workshop, outcomes


def _under_test_host(machine: Machine, case: Case, candidate: Candidate) -> None:
    with ExitStack() as nodes:

        def load(program: Program, packed: tuple[Array, ...]) -> Node:
            return nodes.enter_context(closing(Node(program, packed, device=machine.device)))

        check(machine.backend(), case, candidate.precision, candidate, load)


def kernel(machine: Machine, name: str, precision: Precision) -> Result:
    backend, case = machine.backend(), CASES[name]
    candidate = everywhere(backend.candidates(case.problem, precision)[0])
    load = load_in_ort
    if backend.mode == "direct":
        load = partial(load, providers=[("CUDAExecutionProvider", {"device_id": machine.device})])
    check(backend, case, precision, candidate, load)
    _under_test_host(machine, case, candidate)
    return {"modes": [f"{backend.mode} in ORT", "direct under the test host"]}


def tiles(machine: Machine, name: str, precision: Precision) -> Result:
    """Each configuration that is timed, on few enough rows for the reference."""
    row = ROWS[name]
    candidates = row.candidates(machine.backend(), precision)
    for candidate in candidates:
        _under_test_host(machine, row.case, candidate)
    return {"configurations": [dict(candidate.configs[0]) for candidate in candidates]}


def require_no_defect(plan: Plan) -> None:
    """Verification hides a wrong kernel behind a right answer, so the plan is what tells."""
    faults = {
        f"{part.engine}: {part.fallback.message}"
        for part in plan.partitions
        if part.fallback and part.fallback.code != "slower"
    }
    assert not faults, "; ".join(sorted(faults))


def fixture(machine: Machine, name: str, precision: Precision) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        workshop = Workshop(Path(folder), FIXTURES / f"{name}.onnx")
        plan = workshop.build(backend=machine.backend(), precision=precision).plan
        require_no_defect(plan)
        error = float(workshop.error(feeds_for(workshop.source), device=machine.device))
    tolerance = plan.verification.tolerance
    assert error <= tolerance, f"{error:.1e} from its source, and {tolerance:.1e} is allowed"
    return {
        "error": error,
        "tolerance": tolerance,
        "partitions": dict(Counter(outcomes(plan))),
        "notes": sorted({part.note for part in plan.partitions if part.kernel and part.note}),
    }

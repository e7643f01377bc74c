"""The test suite's own checks, on this machine's driver."""

import os
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from benchmarks.card.jobs import Result
from benchmarks.card.machine import Machine
from benchmarks.card.rows import ROWS
from benchmarks.conformance.cases import Case
from benchmarks.conformance.cuda_accuracy import check, everywhere, load_in_ort
from benchmarks.conformance.cuda_attention_cases import SPLIT_CASES
from benchmarks.conformance.cuda_cases import CASES, INT8_CASES
from benchmarks.conformance.cuda_host import Node
from benchmarks.conformance.exports import FIXTURES, exact_outputs, feeds_for
from fuseline_kernels.backend import Backend, Candidate, Precision
from fuseline_kernels.program import Program
from fuseline_kernels.tensors import Array
from fuseline_planner.contract.options import Options
from fuseline_planner.contract.plan import Plan
from fuseline_planner.pipeline.build import build
from fuseline_planner.runtime.sessions import Session, SessionSettings
from fuseline_planner.verification.compare import output_errors
from fuseline_planner.verification.tolerance import bound

ALL_CASES = CASES | {f"attention-split-{name}": case for name, case in SPLIT_CASES.items()}


def _under_test_host(machine: Machine, case: Case, candidate: Candidate) -> None:
    with ExitStack() as nodes:

        def load(program: Program, packed: tuple[Array, ...]) -> Node:
            return nodes.enter_context(closing(Node(program, packed, device=machine.device)))

        check(machine.backend(), case, candidate.precision, candidate, load)


def kernel(machine: Machine, name: str, precision: Precision) -> Result:
    backend, case = machine.backend(), (INT8_CASES if precision == "int8" else ALL_CASES)[name]
    default = backend.candidates(case.problem, precision)[0]
    load = load_in_ort
    if backend.mode == "direct":
        load = partial(load, providers=[("CUDAExecutionProvider", {"device_id": machine.device})])
    check(backend, case, precision, everywhere(default), load)
    # The forms for very many rows and for very few differ most.
    for candidate in {everywhere(default, bucket) for bucket in (-1, 0)}:
        _under_test_host(machine, case, candidate)
    return {"modes": [f"{backend.mode} in ORT", "direct under the test host"]}


def tiles(machine: Machine, name: str, precision: Precision) -> Result:
    """Each configuration that is timed, on few enough rows for the reference."""
    row = ROWS[name]
    candidates = row.candidates(machine.backend(), precision)
    for candidate in candidates:
        _under_test_host(machine, row.case, candidate)
    return {"configurations": [dict(candidate.configs[0]) for candidate in candidates]}


def build_without_defect(backend: Backend, source: Path, folder: Path, options: Options) -> Plan:
    """Verification hides a wrong kernel behind a right answer, so the plan is what tells."""
    threads = len(os.sched_getaffinity(0))
    plan = build(source, folder, backend=backend, options=options, threads=threads).plan
    faults = {
        f"{part.engine}: {part.fallback.message}"
        for part in plan.partitions
        if part.fallback and part.fallback.code != "slower"
    }
    assert not faults, "; ".join(sorted(faults))
    return plan


def count_outcomes(plan: Plan) -> dict[str, int]:
    recognised = (part for part in plan.partitions if part.engine != "portable")
    return dict(Counter(part.fallback.code if part.fallback else part.state for part in recognised))


def fixture(machine: Machine, name: str, precision: Precision) -> Result:
    source, options = FIXTURES / f"{name}.onnx", Options(tuning="off", precision=precision)
    feeds = feeds_for(source)
    with tempfile.TemporaryDirectory() as folder:
        plan = build_without_defect(machine.backend(), source, Path(folder), options)
        settings = SessionSettings.of(plan, threads=1, device=machine.device)
        actual = Session(Path(folder, "model.onnx"), settings, our_kernels=True).run(feeds)
    error = max(output_errors(actual, exact_outputs(source.read_bytes(), feeds)).values())
    tolerance = bound(plan.verification.tolerance, plan.verification.noise_floor or 0)
    assert error <= tolerance, f"{error:.1e} from its source, and {tolerance:.1e} is allowed"
    return {
        "error": error,
        "tolerance": tolerance,
        "partitions": count_outcomes(plan),
        "notes": sorted({part.note for part in plan.partitions if part.kernel and part.note}),
    }

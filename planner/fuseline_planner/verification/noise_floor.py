"""Measures how much two correct runs of the source model differ, output by output."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from fuseline_planner.contract.errors import OutOfMemory, Terminated
from fuseline_planner.partition.partitions import Partition
from fuseline_planner.probes.requests import TimedRun, timed_run
from fuseline_planner.runtime.failures import SessionFailure
from fuseline_planner.runtime.sessions import Session
from fuseline_planner.verification.compare import output_errors
from fuseline_planner.verification.nudging import NudgedModel, first_float_tensors, nudged
from fuseline_planner.verification.sensitivity import may_round_rows, quantises
from fuseline_planner.verification.tolerance import FP32, own_rounding
from fuseline_planner.verification.workbench import Workbench

Floor: TypeAlias = dict[str, float]  # by output

# A run that fails measures nothing. It must not pass for noise, which would loosen the bound.
_FAILURES = (SessionFailure, OutOfMemory, Terminated)
_BLOCK_ROUNDING = 2.0**-8  # as a share; 8 bits move a block of normal numbers by a little more


def highest(floors: Iterable[Floor]) -> Floor:
    result: Floor = {}
    for floor in floors:
        result |= {name: max(error, result.get(name, 0)) for name, error in floor.items()}
    return result


def with_nudged_inputs(bench: Workbench, source: Session, requests: Sequence[TimedRun]) -> Floor:
    """With the float inputs moved by one ulp."""
    rng, ulp, floors = np.random.default_rng(0), _ulp(bench), []
    for request in requests:
        with suppress(*_FAILURES):
            moved = timed_run(source, nudged(request.feeds, rng, ulp))
            floors.append(output_errors(moved.outputs, request.outputs))
    return highest(floors)


def with_nudged_first_floats(bench: Workbench, requests: Sequence[TimedRun]) -> Floor:
    """Integer inputs can't move by an ulp, so the first floats that follow from them do."""
    steps = dict.fromkeys(first_float_tensors(bench.graph), 1)
    return highest(_nudged_inside(bench, steps, requests, [(0, _ulp(bench))]))


def with_ort_fusions(bench: Workbench, requests: Sequence[TimedRun]) -> Floor:
    floors = []
    with suppress(*_FAILURES):
        stock = Session(bench.source, bench.settings.stock())
        for request in requests:
            with suppress(*_FAILURES):
                fused = timed_run(stock, request.feeds)
                floors.append(output_errors(fused.outputs, request.outputs))
    return highest(floors)


def with_nudged_partitions(
    bench: Workbench,
    partitions: Iterable[Partition],
    requests: Sequence[TimedRun],
    quantised: set[str],
) -> Floor:
    """With the partitions' results moved, which finds noise that one ulp at the inputs does not.

    A model may forget a nudge at its inputs, yet add up the rounding of thousands of operations.
    That need not cancel: ONNX Runtime's Tanh is most of an ulp low at small arguments. And in
    a small model one ulp seldom turns a quantiser's rounding, which a right kernel may do.
    """
    operations = Counter(operation.nodes[-1] for operation in bench.graph.operations)
    steps = dict.fromkeys(first_float_tensors(bench.graph), 1)
    quantisers = filter(quantises, bench.graph.model.graph)
    steps |= {operand: 1 for node in quantisers for operand in node.inputs[:1] if operand}
    for partition in partitions:
        steps |= dict.fromkeys(partition.outputs, sum(operations[n] for n in partition.nodes))
    amounts = [(FP32.ulp, 0.0), (-FP32.ulp, 0.0), (0.0, _ulp(bench))]
    # These are as far off as a partition may be, and count for quantised outputs alone.
    coarse = [(0.0, max(_ulp(bench), FP32.of_partition()))] * 2 if quantised else []
    floors = _nudged_inside(bench, steps, requests, amounts + coarse)
    # ONNX Runtime may leave such rows as they are, where a kernel of ours rounds them.
    rows = {x: 1 for n in bench.graph.model.graph if may_round_rows(n) for x in n.inputs[:1] if x}
    floors += _nudged_inside(bench, rows, requests, [(0.0, _BLOCK_ROUNDING)])
    behind_quantisers = highest(floors[len(amounts) :])
    counted = {name: error for name, error in behind_quantisers.items() if name in quantised}
    return highest([*floors[: len(amounts)], counted])


def _ulp(bench: Workbench) -> float:
    return own_rounding(bench.graph, bench.graph.model.graph.all_nodes()).ulp


def _nudged_inside(
    bench: Workbench,
    steps: Mapping[ir.Value, int],
    requests: Sequence[TimedRun],
    amounts: Sequence[tuple[float, float]],
) -> list[Floor]:
    """A floor for each (drift, jitter) of `amounts`."""
    floors: list[Floor] = [{} for _ in amounts]
    if not (steps and requests):
        return floors
    copy = NudgedModel(bench.graph, steps)
    with suppress(*_FAILURES):
        session = bench.open(copy.model, bench.settings.literal())
        for request in requests:
            with suppress(*_FAILURES):
                # Against the uploaded file's answer, a fault in loading it would pass for noise.
                still = timed_run(session, {**request.feeds, **copy.controls()})
                for index, (drift, jitter) in enumerate(amounts):
                    controls = copy.controls(drift, jitter, seed=index)
                    moved = timed_run(session, {**request.feeds, **controls})
                    errors = output_errors(moved.outputs, still.outputs)
                    floors[index] = highest([floors[index], errors])
    return floors

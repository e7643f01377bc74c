import multiprocessing
import signal
from dataclasses import replace

import numpy as np
import pytest

from fuseline_kernels.cpu.backend import CpuBackend
from fuseline_kernels.problems.attention import Attention
from fuseline_planner.contract.errors import DeviceLost, OutOfMemory
from fuseline_planner.contract.journal import Journal, interrupted
from tests.planner.building import FIXTURES, Workshop, layers, normal, outcomes
from tests.planner.faulty import Crashing, Unlaunchable, Wrong, is_middle
from tests.planner.nets import Net

X = {"x": normal(2, 5, 32)}


def middle(code):
    return ["applied", code, code, "applied", "applied"]


@pytest.mark.parametrize(
    ("backend", "code"),
    [
        (Wrong(1.0001), "mismatch"),
        (Wrong(np.nan), "mismatch"),
        (Unlaunchable(), "execution"),
        (Wrong("no number"), "execution"),
    ],
)
def test_a_faulty_kernel_costs_its_signature_and_the_answers_stay_right(tmp_path, backend, code):
    shop = Workshop(tmp_path, layers())
    plan = shop.build(backend=backend).plan
    assert outcomes(plan) == middle(code)
    assert plan.counts.unexpected_fallback == 2
    assert plan.verification.scope == "model"
    assert shop.error(X) < 1e-5


def test_a_kernel_that_is_wrong_in_one_bucket_of_rows_is_caught(tmp_path):
    class WrongForManyRows(CpuBackend):
        def build(self, problem, candidate):
            program = super().build(problem, candidate)
            if not is_middle(problem):
                return program
            [right] = program.buckets
            [wrong] = super().build(replace(problem, activation="silu"), candidate).buckets
            return replace(
                program, rows=problem.rows, buckets=(replace(right, max_rows=1000), wrong)
            )

    plan = Workshop(tmp_path, layers()).build(backend=WrongForManyRows()).plan
    assert outcomes(plan) == middle("mismatch")


@pytest.mark.parametrize("name", ["minilm.script", "smollm.dynamo"])
def test_attention_that_ignores_its_masks_is_caught_in_its_own_partition(tmp_path, name):
    class Unmasked(CpuBackend):
        def build(self, problem, candidate):
            is_attention = isinstance(problem, Attention)
            return super().build(replace(problem, masks=()) if is_attention else problem, candidate)

    plan = Workshop(tmp_path, FIXTURES / f"{name}.onnx").build(backend=Unmasked()).plan
    blamed = {p.engine for p in plan.partitions if p.fallback and p.fallback.unexpected}
    assert blamed == {"attention"}


class OffByAFactor(CpuBackend):
    """Its elementwise kernels take their first constant to be larger than it is."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def build(self, problem, candidate):
        first, *others = problem.steps
        operand, constant = first.arguments
        first = replace(first, arguments=(operand, constant * self.factor))
        return super().build(replace(problem, steps=(first, *others)), candidate)


def test_a_kernel_that_nothing_can_show_to_be_right_does_not_serve_and_alerts_nobody(tmp_path):
    # One ulp in x changes the result completely, so no error is past four times the floor.
    net = Net()
    model = net.model(net.Sin(net.input("x", "rows", 64) * 1e7))
    plan = Workshop(tmp_path, model).build(backend=OffByAFactor(1.1)).plan
    assert outcomes(plan) == ["unavailable"]


def test_a_near_tie_inside_a_kernel_on_a_real_runs_activations_alerts_nobody(tmp_path):
    net = Net()
    scaled = net.input("x", "rows", 4) * 1.5
    model = net.model(net.Where(net.Less(scaled, 0.75 * (1 + 1e-6)), scaled, 100.0))
    sample = {"x": np.float32([[0.5, 0.1, 0.2, 0.3]])}
    plan = Workshop(tmp_path, model).build(backend=OffByAFactor(1 + 2e-6), samples=[sample]).plan
    assert outcomes(plan) == ["applied"]
    assert "near tie" in plan.verification.note
    assert "each kernel was checked alone, on the activations" in plan.verification.note


def test_missing_only_the_clients_tighter_tolerance_alerts_nobody(tmp_path):
    plan = Workshop(tmp_path, layers()).build(backend=Wrong(1 + 4e-6), tolerance=1e-5).plan
    assert outcomes(plan) == middle("accuracy")
    assert plan.counts.unexpected_fallback == 0


def test_running_out_of_memory_is_no_verdict(tmp_path):
    class ShortOfMemoryOnce(CpuBackend):
        failures = iter([True])

        def pack(self, problem, candidate, weights):
            if is_middle(problem) and next(self.failures, False):
                raise MemoryError
            return super().pack(problem, candidate, weights)

    plan = Workshop(tmp_path, layers()).build(backend=ShortOfMemoryOnce()).plan
    assert set(outcomes(plan)) == {"applied"}


def build_with_a_crashing_kernel(folder):
    Workshop(folder, layers()).build(backend=Crashing(), journal=folder / "journal")


@pytest.mark.slow
def test_a_build_that_crashed_starts_again_without_that_kernel(tmp_path):
    def exit_code():
        spawn = multiprocessing.get_context("spawn")
        child = spawn.Process(target=build_with_a_crashing_kernel, args=[tmp_path])
        child.start()
        child.join()
        return child.exitcode

    assert exit_code() == -signal.SIGSEGV
    assert interrupted(tmp_path / "journal")
    assert exit_code() == 0
    assert not interrupted(tmp_path / "journal")
    shop = Workshop(tmp_path, layers())
    assert shop.error(X) < 1e-5
    assert outcomes(shop.build(journal=tmp_path / "journal").plan) == middle("execution")


@pytest.mark.parametrize(("error", "blamed"), [(DeviceLost, True), (OutOfMemory, False)])
def test_only_an_error_that_ends_the_process_stays_in_the_journal(tmp_path, error, blamed):
    path = tmp_path / "journal"
    with pytest.raises(error), Journal(path).running("kernel"):
        raise error
    assert interrupted(path) == Journal(path).crashed("kernel") == blamed

"""Tuning on a card. The stand-in's clock moves only by what each launch is said to cost."""

import math
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest

from fuseline_kernels.cuda import backend as cuda_backend
from fuseline_kernels.cuda.compiler import Compiler
from fuseline_kernels.cuda.templates.linear import LinearTemplate
from fuseline_kernels.targets import select
from fuseline_planner.contract.errors import DeviceLost
from fuseline_planner.contract.journal import interrupted
from fuseline_planner.contract.limits import CUDA_BATCH_TOKENS
from fuseline_planner.pipeline import settle
from fuseline_planner.runtime.card_session import open_as_served
from fuseline_planner.runtime.sessions import SessionSettings
from fuseline_planner.tuning import cuda, partitions
from fuseline_planner.tuning.benchmark import Benchmark
from fuseline_planner.tuning.events import TimedStream
from fuseline_planner.tuning.model import warmed
from tests.kernels.cuda.fixtures import card  # noqa: F401
from tests.kernels.cuda.standin.card import Copy
from tests.kernels.cuda.standin.driver import DRIVER
from tests.planner.building import MemoryCache, Workshop, normal, outcomes
from tests.planner.faulty import relaunched
from tests.planner.nets import Net

pytestmark = pytest.mark.slow

LIMITS = (32, 128, None)


@pytest.fixture(autouse=True)
def tuning(card, monkeypatch):  # noqa: F811
    """Products get three buckets and two configurations. It shows what was timed and chosen."""
    seen = SimpleNamespace(shapes=[], decisions=[])
    configs, make_inputs = LinearTemplate.configs, cuda.partition_inputs

    def inputs(*arguments):
        feeds = make_inputs(*arguments)
        *rows, depth = max(feeds.values(), key=lambda array: array.size).shape
        seen.shapes.append((math.prod(rows), depth))
        return feeds

    def tune(bench, decisions):
        tuned = partitions.tune_partitions(bench, decisions)
        seen.decisions = [made for made in tuned.values() if made.state == "applied"]
        return tuned

    monkeypatch.setattr(LinearTemplate, "bucket_limits", lambda self: LIMITS)
    monkeypatch.setattr(LinearTemplate, "configs", lambda self, rows: configs(self, 4096)[:2])
    monkeypatch.setattr(cuda, "partition_inputs", inputs)
    monkeypatch.setattr(cuda, "_TIMING_SECONDS", 0)
    monkeypatch.setattr(settle, "tune_partitions", tune)
    monkeypatch.setitem(partitions.BUDGET_SECONDS, "cuda", 3600)
    return seen


def workshop(folder, *widths):
    net = Net()
    x = net.input("x", "batch", "seq", widths[0])
    for depth, width in pairwise(widths):
        x = net.Relu(x @ net.weight(depth, width))
    return Workshop(folder, net.model(x))


def is_default(started):
    """Verification launches the default before anything is timed."""
    return started.cubin.source == DRIVER.launches[0].cubin.source


def like_the_first(decision):
    """For each bucket, whether it kept the configuration of the first."""
    (candidate,) = decision.candidates
    return [config == candidate.configs[0] for config in candidate.configs]


def test_each_bucket_takes_what_is_fastest_on_the_card_and_the_choice_is_cached_with_its_code(
    tmp_path, monkeypatch, tuning
):
    def cost(started):
        """In milliseconds. A lead of two microseconds would be lost in the host's own time."""
        rival_wins = bool(tuning.shapes) and tuning.shapes[-1][0] > LIMITS[0]
        return 0.010 if is_default(started) == rival_wins else 0.008

    monkeypatch.setattr(DRIVER, "cost", cost)
    shop, cache = workshop(tmp_path, 32, 32), MemoryCache()
    plan = shop.build(backend=select("cuda"), cache=cache, tuning="measure").plan
    assert like_the_first(*tuning.decisions) == [True, False, False]
    assert shop.error({"x": normal(2, 70, 32)}) <= plan.verification.tolerance
    # Between the two measurements for the plan, the races: large and full, small, and the rest.
    raced = [rows for rows, _ in tuning.shapes[2:-2]]
    assert raced == [8 * 256, CUDA_BATCH_TOKENS, 16, 128]
    # This card runs none of ORT's kernels, so there is no stock to lose to or to beat.
    assert plan.partitions[0].timing == {"small_ms": 0.008, "large_ms": 0.008}
    assert (outcomes(plan), plan.speedup) == (["applied"], ())

    built = (shop.output / "model.onnx").read_bytes()
    monkeypatch.setattr(cuda_backend, "_COMPILER", Compiler())
    monkeypatch.setattr(Compiler, "_compile", lambda *_: pytest.fail("it compiled again"))
    assert shop.build(backend=select("cuda"), cache=cache, tuning="measure").plan_cached
    assert (shop.output / "model.onnx").read_bytes() == built


def test_a_short_budget_goes_to_the_signature_that_takes_most_of_the_time(
    tmp_path, monkeypatch, tuning
):
    def cost(started):
        return 0.01 if not tuning.shapes or tuning.shapes[-1][1] == 32 else 0.03

    def clock():
        """It runs out with the third race, after two measurements of each signature."""
        return math.inf if len(tuning.shapes) >= 4 + 5 else 0

    monkeypatch.setattr(DRIVER, "cost", cost)
    monkeypatch.setattr(cuda, "time", SimpleNamespace(monotonic=clock))
    workshop(tmp_path, 32, 48, 32).build(backend=select("cuda"), tuning="measure")
    large = [8 * 256, CUDA_BATCH_TOKENS]
    assert tuning.shapes[4:] == [*((n, 48) for n in (*large, 16)), *((n, 32) for n in large)]


def test_a_kernel_whose_source_nodes_fail_on_the_card_is_still_timed(tmp_path, monkeypatch, card):  # noqa: F811
    def tune_as_if_ort_had_kernels(bench, decisions):
        card.activity()
        trusting = replace(bench, settings=replace(bench.settings, source_on_cpu=False))
        return partitions.tune_partitions(trusting, decisions)

    monkeypatch.setattr(settle, "tune_partitions", tune_as_if_ort_had_kernels)
    plan = workshop(tmp_path, 32, 32).build(backend=select("cuda"), tuning="measure").plan
    assert any("cublas" in refusal.lower() for refusal in card.activity().refusals)
    assert plan.partitions[0].timing == {"small_ms": 0.01, "large_ms": 0.01}


def test_a_whole_model_is_timed_with_its_pinned_copies_and_from_a_graph(tmp_path, card):  # noqa: F811
    shop, feeds = workshop(tmp_path, 32, 32), {"x": normal(2, 5, 32)}
    settings = SessionSettings.of(shop.build(backend=select("cuda")).plan, threads=1, device=0)
    run = warmed(open_as_served(shop.output / "model.onnx", settings, our_kernels=True), feeds)
    card.activity()
    run()
    did = card.activity()
    assert (len(did.graphs), did.launches) == (1, [])
    assert did.to_device == did.to_host == [Copy(feeds["x"].nbytes, pinned=True)]


def test_bench_checks_the_answers_and_claims_no_speedup_where_stock_cannot_run(tmp_path):
    shop = workshop(tmp_path, 32, 32)
    plan = shop.build(backend=select("cuda")).plan
    benchmark = Benchmark(shop.source, select("cuda"), plan.options, threads=1)
    references = benchmark.prepare([{"x": (2, 5, 32)}], [])
    (case,) = benchmark.run(references, plan, shop.output / "model.onnx", print).cases
    assert (case.answers, case.timing) == ("agree", None)
    assert "can't run the model on this card" in case.note


def test_a_winner_that_is_wrong_is_left_out(tmp_path, monkeypatch, tuning):
    backend = select("cuda")
    honest = backend.build

    def idle_but_for_the_default(problem, candidate):
        program = honest(problem, candidate)
        is_honest = candidate == backend.candidates(problem, "auto")[0]
        return program if is_honest else relaunched(program, lambda launches: ())

    monkeypatch.setattr(backend, "build", idle_but_for_the_default)
    shop = workshop(tmp_path, 32, 32)
    plan = shop.build(backend=backend, tuning="measure").plan
    assert like_the_first(*tuning.decisions) == [True] * 3
    assert "another configuration was left out" in plan.partitions[0].note
    assert shop.error({"x": normal(2, 70, 32)}) <= plan.verification.tolerance


def test_after_a_fault_while_timing_the_next_build_keeps_the_default(
    tmp_path,
    monkeypatch,
    card,  # noqa: F811
):
    seconds = TimedStream.seconds

    def faulting(stream, enqueue, repeats):
        card.fault()
        enqueue()  # the stand-in skips the work of the runs that are timed
        return seconds(stream, enqueue, repeats)

    monkeypatch.setattr(TimedStream, "seconds", faulting)
    shop, journal = workshop(tmp_path, 32, 32), tmp_path / "journal"
    with pytest.raises(DeviceLost):
        shop.build(backend=select("cuda"), tuning="measure", journal=journal)
    assert interrupted(journal)
    DRIVER.forget_faults()  # as a new process would
    plan = shop.build(backend=select("cuda"), tuning="measure", journal=journal).plan
    assert (outcomes(plan), plan.partitions[0].timing) == (["applied"], {})

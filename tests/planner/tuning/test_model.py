"""Timing the whole model. The times are fixed, so that each test sees what is done with them."""

from dataclasses import replace
from itertools import compress

import numpy as np
import onnx
import pytest

from fuseline_kernels.targets import select
from fuseline_planner.decisions.decision import applied
from fuseline_planner.pipeline import settle
from fuseline_planner.rewriting import saturation
from fuseline_planner.runtime import sessions
from fuseline_planner.runtime.sessions import Session
from fuseline_planner.tuning import model, partitions
from fuseline_planner.tuning.timing import PairedTimes, Times
from fuseline_planner.verification import model as verification
from fuseline_planner.verification.workbench import Workbench
from tests.kernels.cuda.fixtures import standin  # noqa: F401
from tests.planner.building import Workshop, layers, normal, outcomes, parse
from tests.planner.nets import Net
from tests.planner.rewriting.test_fused_operators import group_query

X = {"x": normal(2, 5, 32)}


@pytest.fixture
def fix_times(monkeypatch):
    """Takes the other side's seconds, by its session; the planned model takes one."""

    class Described(Session):
        def __init__(self, path, settings, our_kernels=False):
            super().__init__(path, settings, our_kernels=our_kernels)
            self.fusions, self.ours = settings.ort_fusions, our_kernels

    def fix(seconds_of):
        def time_pair(planned, other, feeds, seconds):
            planned.run(feeds), other.run(feeds)
            return PairedTimes(Times((1,) * 8), Times((seconds_of(other),) * 8))

        monkeypatch.setattr(model, "time_pair", time_pair)

    monkeypatch.setattr(model, "open_as_served", Described)
    monkeypatch.setitem(partitions.BUDGET_SECONDS, "cpu", 0)
    return fix


@pytest.mark.parametrize(
    ("fused", "unfused", "verdict", "outcome"),
    [(1, 1.67, "same", "applied"), (0.5, 2, "slower", "applied"), (0.5, 0.7, "slower", "slower")],
)
def test_stock_is_timed_with_its_fusions_and_serves_only_if_it_wins_as_it_would_run(
    tmp_path, monkeypatch, fix_times, fused, unfused, verdict, outcome
):
    def verify_model(*arguments):
        """As for a model that ONNX Runtime's fusions make wrong."""
        verified = verification.verify_model(*arguments)
        return replace(verified, settings=replace(verified.settings, ort_fusions=False))

    monkeypatch.setattr("fuseline_planner.pipeline.settle.verify_model", verify_model)
    monkeypatch.setattr(model, "verify_model", verify_model)
    fix_times(lambda stock: fused if stock.fusions else unfused)
    shop = Workshop(tmp_path, layers())
    plan = shop.build(tuning="measure").plan
    assert {(one.stock_ms, one.verdict) for one in plan.speedup} == {(fused * 1e3, verdict)}
    assert set(outcomes(plan)) == {outcome}
    has_kernels = b"fuseline" in (shop.output / "model.onnx").read_bytes()
    assert has_kernels == (outcome == "applied")
    assert shop.error(X) < 1e-5


def test_a_sample_that_the_source_would_serve_does_not_keep_the_others_from_being_timed(
    tmp_path, fix_times
):
    fix_times(lambda stock: 2)
    source = parse(
        "(float[n, 4] a, float[n, 4] b) => (float[n, 4] y) { c = Add(a, b) y = Tanh(c) }"
    )
    samples = [{"a": normal(2, 4), "b": normal(1, 4)}, {"a": normal(5, 4), "b": normal(5, 4)}]
    plan = Workshop(tmp_path, source).build(tuning="measure", samples=samples).plan
    assert [one.shapes["b"] for one in plan.speedup] == [(5, 4)]


@pytest.mark.parametrize(("without", "outcome"), [(0.5, "slower"), (2, "applied")])
def test_a_kernel_between_convolutions_stays_only_if_the_whole_model_is_no_slower_for_it(
    tmp_path, fix_times, without, outcome
):
    fix_times(lambda other: without if other.ours else 3)
    net = Net()
    x = net.silu(net.Conv(net.input("x", 1, 16, 4, 4), net.weight(16, 16, 1, 1)))
    y = net.linear(net.Conv(x, net.weight(16, 16, 1, 1)).reshape(1, 256), 256, 8)
    shop = Workshop(tmp_path, net.model(y))
    plan = shop.build(tuning="measure").plan
    assert outcomes(plan) == ["inherited", outcome, "inherited", "applied"]
    assert shop.error({"x": normal(1, 16, 4, 4)}) < 1e-5


def norms(*widths):
    """A model with one norm of each width, side by side."""
    net = Net()
    return net.model(*(net.rms_norm(net.input(f"x{n}", "rows", n), n) for n in widths))


@pytest.mark.slow
@pytest.mark.usefixtures("standin")
@pytest.mark.parametrize(
    ("alone", "gains", "graphs_gain", "expected"),
    [
        pytest.param([2, 1, 1], [0.3, 0, 0], 1, "slower applied applied", id="slow-at-size"),
        pytest.param([2, 1, 1], [-0.1, 0, 0], 1, "applied applied applied", id="conversions"),
        pytest.param([2, 1, 1], [0.3, 0, 0], 3, "applied applied applied", id="graphs"),
        pytest.param([2, 1, 1], [0.8, 0, 0], 3, "slower applied applied", id="worth-the-graphs"),
        pytest.param([3, 2, 1], [0.02, 0.02, 0], 1, "slower slower applied", id="together"),
        pytest.param([3, 2, 1], [-0.1, 0.3, 0], 1, "applied slower applied", id="one-of-two"),
        pytest.param([1.05, 1, 1], [0.3, 0, 0], 1, "applied applied applied", id="not-tried"),
    ],
)
def test_on_a_card_a_kernel_that_loses_alone_goes_if_the_whole_model_gains_by_that(
    tmp_path, monkeypatch, alone, gains, graphs_gain, expected
):
    """The stand-in has no kernels of ORT's to lose to, so ours are staged and the times are given.

    `alone` is each kernel's time over stock's, and `gains` the share of the model's time at the
    large shape that its going saves. A model that is wholly ours is `graphs_gain` times faster at
    the small one.
    """
    widths, written, write = (16, 32, 48), {}, Workbench.write

    def watched_write(bench, decisions, path):
        written[path] = [made.state != "applied" for made in decisions.values() if made.timing]
        write(bench, decisions, path)

    def time_pair(planned, other, feeds, seconds):
        def times(path):
            if (dropped := written.get(path)) is None:
                return Times((100,) * 8)  # stock
            if len(feeds["x16"]) > 1:
                return Times((1 - sum(compress(gains, dropped)),) * 8)
            return Times((graphs_gain if any(dropped) else 1,) * 8)

        return PairedTimes(times(planned), times(other))

    def verify_and_tune(bench, decisions, reference, path):
        timed = {
            part: replace(made, timing={"large_ms": ms, "large_stock_ms": 1})
            for (part, made), ms in zip(applied(decisions).items(), alone, strict=True)
        }
        verified = verification.verify_model(bench, decisions | timed, reference, path)
        return model.tune_model(bench, verified, reference, path, samples)[0]

    monkeypatch.setattr(Workbench, "write", watched_write)
    monkeypatch.setattr(model, "open_as_served", lambda path, *_, **__: path)
    monkeypatch.setattr(model, "time_pair", time_pair)
    monkeypatch.setattr(settle, "verify_partitions", lambda bench, decisions: decisions)
    monkeypatch.setattr(settle, "verify_model", verify_and_tune)
    samples = [{f"x{n}": normal(rows, n) for n in widths} for rows in (1, 5)]
    shop = Workshop(tmp_path, norms(*widths))
    plan = shop.build(backend=select("cuda", staged=True), samples=samples).plan
    assert outcomes(plan) == expected.split()
    assert (shop.output / "model.onnx").read_bytes().count(b"CudaProgram") == expected.count("app")
    assert shop.error(samples[1]) < 1e-5


@pytest.mark.parametrize(("mixed", "outcome"), [(0.5, "slower"), (2, "applied")])
def test_group_query_attention_goes_back_to_onnx_runtime_if_a_sample_is_faster_so(
    tmp_path, fix_times, mixed, outcome
):
    net = Net()
    shop = Workshop(tmp_path, net.model(*group_query(net, packed=True)))
    step = {"x": normal(1, 1, 64), "key": normal(1, 2, 9, 16), "value": normal(1, 2, 9, 16, seed=1)}
    step |= {"lengths": np.array([9], np.int32), "total": np.array(10, np.int32)}
    fix_times(lambda other: mixed if other.ours else 2)
    assert outcomes(shop.build(tuning="measure", samples=[step]).plan)[:2] == ["applied", outcome]
    served = {node.op_type for node in onnx.load(shop.output / "model.onnx").graph.node}
    assert ("GroupQueryAttention" in served) == (outcome == "slower")
    assert shop.error(step) < 1e-5


def test_a_stock_that_saturates_is_timed_and_served_in_its_exact_form(
    tmp_path, monkeypatch, fix_times
):
    source = parse(
        """(uint8[n, 64] a) => (float[n, 16] y) {
            sums = MatMulInteger(a, b)  floats = Cast<to = 1>(sums)
            twice = Add(floats, floats)  y = Sub(twice, floats)
        }""",
        b=np.full((64, 16), 127, np.int8),
    )
    feeds, answers = {"a": np.full((4, 64), 255, np.uint8)}, []
    fix_times(lambda stock: answers.append(stock.run(feeds)["y"]) or 0.5)
    shop = Workshop(tmp_path, source)
    for saturates, form in ((False, "uploaded"), (True, "exact")):
        monkeypatch.setattr(saturation, "saturates", lambda saturates=saturates: saturates)
        answers.clear()
        plan = shop.build(tuning="measure").plan
        assert {one.stock_form for one in plan.speedup} == {form}
    assert "slower" in outcomes(plan) and not plan.counts.applied
    # This session has none of our settings or kernels, as when someone runs the written file.
    written = sessions.ort.InferenceSession(
        shop.output / "model.onnx", providers=["CPUExecutionProvider"]
    )
    assert np.unique([*answers, *written.run(None, feeds)]).tolist() == [255 * 127 * 64]

"""Pinned copies, CUDA graphs and device memory, under ORT's real provider on the stand-in card."""

# ruff: noqa: F811  # tests take the imported fixture by its name

import ctypes
import os
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from fuseline_kernels.targets import select
from fuseline_planner.contract.errors import DeviceLost, Terminated
from fuseline_planner.runtime import card_session, cuda_graphs
from fuseline_planner.runtime.capturing import why_not_captured
from fuseline_planner.runtime.card_session import CardSession
from fuseline_planner.runtime.failures import DeviceFull, OverDeviceLimit, SessionFailure
from fuseline_planner.runtime.sessions import Session, SessionSettings, Stop
from tests.kernels.cuda.fixtures import card  # noqa: F401
from tests.kernels.cuda.standin.driver import DRIVER
from tests.planner.building import Workshop, normal, parse, save

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("card")]

MIB = 1 << 20
SETTINGS = SessionSettings(provider="cuda", threads=1, deterministic=True, cuda_graphs=True)
NORMS = """(float[rows, 32] x, float[rows, 32] skip) => (float[rows, 32] y, float[rows, 32] z) {
    sum = Add(x, skip)
    y = LayerNormalization(sum, scale)
    between = LayerNormalization(y, other)
    z = LayerNormalization(between, scale)
}"""
_built = []


@pytest.fixture
def shop(tmp_path_factory, card):
    if not _built:
        card.multiprocessors = 2
        model = parse(NORMS, scale=normal(32), other=normal(32, seed=1))
        shop = Workshop(tmp_path_factory.mktemp("norms"), model)
        assert shop.build(backend=select("cuda")).plan.placement.cuda_graphs
        _built.append(shop)
    return _built[0]


@pytest.fixture
def events():
    return []


@pytest.fixture
def session(shop, events):
    path = shop.output / "model.onnx"
    return CardSession(path, SETTINGS, our_kernels=True, report=events.append)


def feeds(rows, seed=0):
    return {"x": normal(rows, 32, seed=seed), "skip": normal(rows, 32, seed=seed + 100)}


def assert_right(shop, session, given, names=None):
    outputs, expected = session.run(given, names), shop.expected(given)
    assert list(outputs) == (names or ["y", "z"])
    for name, output in outputs.items():
        np.testing.assert_allclose(output, expected[name], atol=1e-4)


def copier(folder, kind="float", **changes):
    """It needs no kernel, so its tensors may be large."""
    model = parse(f"({kind}[n] x) => ({kind}[n] y) {{ y = Identity(x) }}")
    return CardSession(save(folder, model), replace(SETTINGS, **changes))


def floats(size):
    return {"x": np.arange(size // 4, dtype=np.float32)}


def test_a_plain_run_copies_through_pinned_memory(shop, session, card):
    card.activity()
    assert_right(shop, session, feeds(3))
    done = card.activity()
    assert (len(done.launches), done.graphs) == (3, [])
    assert (done.to_device, done.to_host) == ([(384, True)] * 2, [(384, True)] * 2)


def test_shapes_that_recur_cost_one_graph_launch_and_one_upload(shop, session, events, card):
    for seed in range(3):
        assert_right(shop, session, feeds(3, seed))
    assert events == ["captured"]
    card.activity()
    assert_right(shop, session, dict(reversed(feeds(3, 9).items())))
    done = card.activity()
    assert (done.launches, done.graphs, done.allocations) == ([], [3], [])
    assert [copy.pinned for copy in (*done.to_device, *done.to_host)] == [True] * 3
    assert events == ["captured", "replayed"]


def test_other_shapes_never_replay_a_graph(shop, session, card):
    session.prepare(feeds(3))
    card.activity()
    for rows in (2, 4, 0):
        assert_right(shop, session, feeds(rows))
    with pytest.raises(SessionFailure) as failure:
        session.run(feeds(3) | {"skip": normal(1, 32)})
    assert (failure.value.cause, card.activity().graphs) == ("guard", [])


def test_one_graph_serves_any_of_the_outputs_and_only_those_are_copied(shop, session, card):
    for _ in range(3):
        assert_right(shop, session, feeds(3), ["y"])
    card.activity()
    assert_right(shop, session, feeds(3, 1), ["z"])
    done = card.activity()
    assert (len(done.graphs), len(done.to_host), done.launches) == (1, 1, [])


def test_outputs_that_the_caller_keeps_outlast_later_runs_and_the_session(shop, tmp_path):
    session = copier(tmp_path)
    kept = [session.run({"x": np.full(5, n, np.float32)})["y"][1:] for n in range(6)]
    del session
    assert [each.tolist() for each in kept] == [[n] * 4 for n in range(6)]


def test_a_graph_is_verified_again_after_a_later_capture(shop, session, card):
    session.prepare(feeds(3))
    session.prepare(feeds(2))
    for launches in (3, 0):
        card.activity()
        assert_right(shop, session, feeds(3, launches))
        done = card.activity()
        assert (len(done.launches), len(done.graphs)) == (launches, 1)


@pytest.mark.parametrize("runs_before", [2, 3])
def test_a_graph_that_disagrees_is_dropped_before_it_answers(
    shop, session, events, monkeypatch, caplog, runs_before
):
    for _ in range(runs_before):
        session.run(feeds(3))
    session.prepare(feeds(2))
    events.clear()
    monkeypatch.setattr(DRIVER, "cuGraphLaunch", lambda *_: None)
    for _ in range(4):
        assert_right(shop, session, feeds(3))
    assert events == ["dropped"]
    assert "'x' [3, 32] is dropped, since its output 'y' differs" in caplog.text


def test_a_capture_that_fails_costs_no_request(shop, session, events, monkeypatch, caplog):
    begin = DRIVER.cuStreamBeginCapture

    def begin_and_disturb(*arguments):
        begin(*arguments)
        with pytest.raises(Exception, match="allocating"):
            DRIVER.cuMemAlloc(0, 1)

    with monkeypatch.context() as patch:
        patch.setattr(DRIVER, "cuStreamBeginCapture", begin_and_disturb)
        for seed in range(4):
            assert_right(shop, session, feeds(3, seed))
    assert "its capture failed" in caplog.text
    session.prepare(feeds(2))
    assert_right(shop, session, feeds(2, 1))
    assert events == ["dropped", "captured", "replayed"]


def test_a_run_that_was_stopped_is_not_replayed(session, card):
    session.prepare(feeds(3))
    card.activity()
    (stop := Stop()).set()
    with pytest.raises(Terminated):
        session.run(feeds(3), stop=stop)
    assert card.activity().kernels == []


def test_a_fault_in_a_replay_loses_the_device(session, card):
    session.prepare(feeds(3))
    card.fault()
    with pytest.raises(DeviceLost):
        session.run(feeds(3))
    ctypes.CDLL(None).cudaGetLastError()  # or the next test's first kernel would report it


@pytest.mark.parametrize(
    ("kind", "dtype"), [("bfloat16", ml_dtypes.bfloat16), ("bool", bool), ("int64", np.int64)]
)
def test_every_numeric_type_is_bound(tmp_path, card, kind, dtype):
    session = copier(tmp_path, kind)
    for turn in range(4):
        x = np.roll([0, 1, 1, 1, 1], turn).astype(dtype)
        y = session.run({"x": x})["y"]
        assert (y.dtype, y.tolist()) == (x.dtype, x.tolist())
    assert len(card.activity().captures) == 1


def test_strings_run_without_a_graph(tmp_path):
    session = copier(tmp_path, "string")
    assert not session.captures
    for text in "abcd":
        assert session.run({"x": np.array([text], object)})["y"].tolist() == [text]


def test_graphs_are_bounded_in_number_and_in_size(tmp_path, card, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 2)
    session = copier(tmp_path)
    session.prepare(floats(17 * MIB))
    assert card.activity().captures == []
    for size in (4, 8, 12):
        session.prepare(floats(size))
    assert len(card.activity().captures) == 2
    session.trim(floats(4))
    session.prepare(floats(12))
    assert len(card.activity().captures) == 1


def test_forgotten_graphs_end_with_their_session(tmp_path, card, monkeypatch):
    monkeypatch.setattr(card_session, "_CAPTURES_IN_A_SESSION", 1)
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 1)
    session, destroyed = copier(tmp_path), []
    session.prepare(floats(8))
    monkeypatch.setattr(DRIVER, "cuGraphExecDestroy", destroyed.append)
    session.trim(floats(4))
    assert len(destroyed) == 1
    session.prepare(floats(8))
    assert session.run({"x": np.float32([5, 6])})["y"].tolist() == [5, 6]


def test_memory_is_given_back_with_the_graphs_only_if_it_is_much(tmp_path, card, monkeypatch):
    monkeypatch.setattr(card_session, "_KEPT_FOR_GRAPHS_BYTES", 64 * MIB)
    session = copier(tmp_path)
    session.run(floats(4))
    before = card.held()[os.getpid()]
    session.prepare(floats(8))
    session.trim(floats(4))
    card.activity()
    session.run(floats(8))
    assert len(card.activity().graphs) == 1

    session.run(floats(40 * MIB))
    assert card.held()[os.getpid()] > before + 80 * MIB
    session.trim(floats(4))
    assert card.held()[os.getpid()] == before
    for turn in range(4):
        assert session.run({"x": np.float32([turn, 1])})["y"].tolist() == [turn, 1]


@pytest.mark.parametrize("shortage", [OverDeviceLimit, DeviceFull])
def test_running_out_of_memory_costs_one_run(tmp_path, card, shortage):
    if shortage is DeviceFull:
        card.memory = 64 * MIB
    session = copier(tmp_path, max_device_bytes=64 * MIB * (shortage is OverDeviceLimit))
    session.prepare(floats(8))
    with pytest.raises(shortage):
        session.run(floats(40 * MIB))
    assert card.held()[os.getpid()] < 4 * MIB
    for size in (8, 8, 8, 3 * MIB, 6 * MIB, 12 * MIB, 15 * MIB):  # the last finds no block to reuse
        np.testing.assert_array_equal(session.run(floats(size))["y"], floats(size)["x"])
        assert card.held()[os.getpid()] <= 64 * MIB


@pytest.mark.parametrize(
    ("ports", "nodes", "reason"),
    [
        ("float[n] x", "y = Relu(x)", None),
        ("float[n] x", "s = Shape(x)  t = Concat<axis = 0>(s, one)  y = Reshape(x, t)", None),
        ("float[n] x, int64[2] s", "y = Reshape(x, s)", "the input 's' are read on the host"),
        ("float[n] x", "r = Relu(x)  [a] y = Atan(r)", "the Atan node 'a' runs on the host"),
        ("float[n] x", "[r] y = RandomNormalLike(x)", "RandomNormalLike node 'r' runs on a kernel"),
        ("float[n, n] x, float[n] b", "[g] y = Gemm(x, x, b)", "Gemm node 'g' runs on a kernel"),
        ("float[n, 1, 4, 4] x, float[3, 4, 4] w", "y = MatMul(x, w)", "MatMul node"),
        ("float[n] x", "i = NonZero(x)  y = Cast<to = 1>(i)", "NonZero node"),
    ],
)
def test_a_model_is_captured_only_if_its_launches_follow_from_shapes(ports, nodes, reason):
    model = parse(f"({ports}) => (float[] y) {{ {nodes} }}", one=[1]).SerializeToString()
    told = why_not_captured(Session(model, replace(SETTINGS, cuda_graphs=False)))
    assert reason in told if reason else told is None


def test_an_input_that_nothing_reads_does_not_keep_our_nodes_from_a_graph(tmp_path, card):
    text = "(float[n, 32] x, int64[n] unread) => (float[n, 32] y) { y = LayerNormalization(x, s) }"
    card.multiprocessors = 2
    shop = Workshop(tmp_path, parse(text, s=normal(32)))
    assert shop.build(backend=select("cuda")).plan.placement.cuda_graphs
    session = CardSession(shop.output / "model.onnx", SETTINGS, our_kernels=True)
    session.prepare(given := {"x": normal(2, 32), "unread": np.int64([1, 2])})
    card.activity()
    np.testing.assert_allclose(session.run(given)["y"], shop.expected(given)["y"], atol=1e-4)
    assert card.activity().graphs == [1]


def test_a_model_that_ort_will_not_capture_runs_without_graphs(tmp_path):
    nodes = "a = Identity(x)  b = Atan(a)  c = Reshape(b, shape)  y = Atan(c)"
    model = parse(f"(float[4] x) => (float[2, 2] y) {{ {nodes} }}", shape=[2, 2])
    session = CardSession(save(tmp_path, model), replace(SETTINGS, ort_fusions=False))
    assert not session.captures
    for value in range(4):
        y = session.run({"x": np.full(4, value, np.float32)})["y"]
        np.testing.assert_allclose(y, np.full((2, 2), np.arctan(np.arctan(value))), rtol=1e-6)

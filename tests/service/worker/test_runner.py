import json
import re
import shutil
import threading
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest

from fuseline_planner.contract.errors import DeviceLost, InvalidInput, OutOfMemory, Terminated
from fuseline_planner.runtime.cuda_provider import cuda_provider_problem
from fuseline_planner.runtime.failures import SessionFailure, translate
from fuseline_planner.runtime.sessions import Session, SessionSettings
from fuseline_service.worker.runner import Runner, Stop
from tests.planner.building import Workshop, normal, parse, save

RESIDUAL = """(float[batch, seq, 32] x, float[batch, seq, 32] skip) => (float[] y) {
    sum = Add(x, skip)
    y = LayerNormalization(sum, scale)
}"""
BROADCAST = {"x": normal(2, 5, 32), "skip": normal(2, 1, 32)}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = Workshop(tmp_path_factory.mktemp("residual"), parse(RESIDUAL, scale=normal(32)))
    assert shop.build().plan.counts.applied == 1
    return shop


def runner_of(folder, text, **weights):
    shop = Workshop(folder, parse(text, **weights))
    shop.build()
    return shop.runner()


def test_a_request_that_breaks_an_assumption_is_served_by_the_source(shop):
    result = shop.runner().run(BROADCAST)
    assert result.fallback == "guard"
    np.testing.assert_array_equal(result.outputs["y"], shop.expected(BROADCAST)["y"])


@pytest.mark.parametrize("our_kernels", [True, False])
def test_a_source_in_the_built_folder_takes_the_place_of_the_upload(shop, tmp_path, our_kernels):
    built = shutil.copytree(shop.output, tmp_path / "built")
    shutil.copy(shop.source, built / "source.onnx")
    runner = Runner(
        built, lambda: pytest.fail("the upload was loaded"), threads=1, our_kernels=our_kernels
    )
    np.testing.assert_array_equal(runner.run(BROADCAST).outputs["y"], shop.expected(BROADCAST)["y"])


def test_the_source_loads_on_demand_and_unloads_when_idle(shop):
    loads = []

    def runner(idle_seconds):
        return Runner(
            shop.output,
            lambda: loads.append(1) or shop.source,
            threads=1,
            idle_seconds=idle_seconds,
        )

    patient = runner(600)
    assert patient.run({"x": normal(2, 5, 32), "skip": normal(2, 5, 32)}).fallback is None
    assert not loads
    patient.run(BROADCAST), patient.run(BROADCAST)
    assert len(loads) == 1
    patient.close()
    hasty, deadline = runner(0), time.monotonic() + 30
    while len(loads) < 3:
        assert time.monotonic() < deadline
        hasty.run(BROADCAST)
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("feeds", "said"),
    [
        (BROADCAST | {"skip": normal(2, 4, 32)}, "axis 'seq' is 5 in x but 4 in skip"),
        (BROADCAST | {"skip": normal(2, 5)}, "rank for input: skip"),
        ({"x": normal(2, 5, 32)}, "skip.* missing"),
    ],
)
def test_what_the_source_refuses_too_is_the_clients_error(shop, feeds, said):
    with pytest.raises(InvalidInput, match=said) as refusal:
        shop.runner().run(feeds)
    assert not any(noise in str(refusal.value) for noise in (" /", "::", ".h:", "ONNXRuntimeError"))


@pytest.mark.parametrize(
    "node",
    [
        "Reshape(x, n)",
        "Expand(x, n)",
        "Tile(x, n)",
        "Squeeze(x, n)",
        "ReduceSum(x, n)",
        "TopK(x, n)",
        "Pad(x, n)",
        "GatherND(x, n)",
        "Split(x, n)",
    ],
)
def test_no_error_of_onnx_runtime_shows_its_sources_or_our_folders(tmp_path, node):
    results = "y, unused" if node.startswith("TopK") else "y"
    text = f"(float[a, b] x, int64[c] n) => (float[] y) {{ {results} = {node} }}"
    session = Session(save(tmp_path, parse(text)), SessionSettings(threads=1))
    with pytest.raises(SessionFailure, match=rf"^{node.partition('(')[0]} node: .") as failure:
        session.run({"x": normal(2, 3), "n": np.int64([7])})
    assert not re.search(r"/|::|\.(h|cc)\b|ONNXRuntimeError", str(failure.value))


def test_a_stop_ends_a_run_that_would_not_end(tmp_path):
    text = """(int64 turns, float[1] x) => (float[1] y) {
        y = Loop(turns, "", x)<body = turn (int64 i, bool go, float[1] v) => (bool on, float[1] w) {
            on = Identity(go)
            w = Neg(v)
        }>
    }"""
    runner, stop = runner_of(tmp_path, text), Stop()
    threading.Timer(0.05, stop.set).start()
    with pytest.raises(Terminated):
        runner.run({"turns": np.array(2**60), "x": normal(1)}, stop=stop)
    assert runner.run({"turns": np.array(1), "x": normal(1)}).outputs["y"] == -normal(1)


@pytest.mark.parametrize("node", ["ConstantOfShape(size)", "Expand(x, size)", "Tile(x, size)"])
def test_a_tensor_that_cannot_be_allocated_or_even_measured_is_told_apart(tmp_path, node):
    runner = runner_of(tmp_path, f"(int64[2] size) => (float[] y) {{ y = {node} }}", x=normal(1, 1))
    for size in ([2**55, 1], [2**62, 1], [2**40, 2**40]):
        with pytest.raises(OutOfMemory):
            runner.run({"size": np.int64(size)})


def test_after_a_refused_tensor_the_next_takes_its_own_size_and_not_all_memory(tmp_path):
    runner = runner_of(tmp_path, "(int64[1] size) => (float[] y) { y = ConstantOfShape(size) }")
    with pytest.raises(OutOfMemory):
        runner.run({"size": np.int64([2**50])})
    before = psutil.Process().memory_info().vms
    assert runner.run({"size": np.int64([2**22])}).outputs["y"].nbytes == 2**24
    assert psutil.Process().memory_info().vms < before + 2**28


def test_sequences_and_maps_come_back_as_json_and_only_if_asked_for(tmp_path):
    text = """(float[n, 2] x) => (seq(map(int64, float)) p, seq(float[]) s) {
        p = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(x)
        s = SequenceConstruct(x)
    }"""
    runner, feeds = runner_of(tmp_path, text), {"x": np.float32([[1, 2]])}
    assert (
        json.dumps(runner.run(feeds).outputs)
        == '{"p": [{"3": 1.0, "4": 2.0}], "s": [[[1.0, 2.0]]]}'
    )
    assert list(runner.run(feeds, ["s"]).outputs) == ["s"]


@pytest.mark.parametrize(
    ("kind", "x"),
    [
        ("bfloat16", np.array([1.5, -2], ml_dtypes.bfloat16)),
        ("string", np.array(["a", "é"], object)),
    ],
)
def test_types_that_numpy_lacks_go_in_and_come_out(tmp_path, kind, x):
    runner = runner_of(tmp_path, f"({kind}[n] x) => ({kind}[n] y) {{ y = Identity(x) }}")
    y = runner.run({"x": x}).outputs["y"]
    assert (y.dtype, y.tolist()) == (x.dtype, x.tolist())


def test_a_cuda_session_is_never_quietly_a_cpu_session(tmp_path):
    path = save(tmp_path, parse(RESIDUAL, scale=normal(32)))
    assert "provider" in cuda_provider_problem(device=999)
    with pytest.raises((RuntimeError, SessionFailure)):
        Session(path, SessionSettings(provider="cuda", device=999))


def test_a_fault_is_read_from_the_status_and_not_from_a_nodes_name():
    def kind(name, status):
        text = f"while running Add node. Name:'{name}' Status Message: {status}"
        return type(translate(RuntimeError(text), Path("model.onnx")))

    assert kind("a", "CUDA failure 700: an illegal memory access was encountered") is DeviceLost
    assert kind("a", "CUDA failure 702: the launch timed out and was terminated") is DeviceLost
    assert kind("a", "launching norm failed: hardware stack error (CUDA error 714)") is DeviceLost
    assert kind("a", "launching norm failed: too many resources (CUDA error 701)") is SessionFailure
    assert kind("out of memory", "shapes differ") is SessionFailure

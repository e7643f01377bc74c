import numpy as np

from fuseline_planner.graph.capture import capture
from fuseline_planner.loading.load import load_model
from fuseline_planner.loading.weights import save_model
from fuseline_planner.runtime.sessions import Session, SessionSettings
from fuseline_planner.verification.nudging import NudgedModel, first_float_tensors, nudged
from tests.planner.building import normal, parse, save

LOWEST = -3.4e38


def test_a_nudge_moves_measurements_and_leaves_masks_and_indices():
    feeds = {"x": np.float32([0.3, 0, 1, LOWEST]), "ids": np.int64([5])}
    moved = nudged(feeds, np.random.default_rng(0), 0)
    assert 0 < abs(moved["x"][0] - feeds["x"][0]) < 1e-7
    assert (moved["x"][1:] == feeds["x"][1:]).all()
    assert moved["ids"] == 5


def test_the_first_float_tensors_are_the_first_that_rounding_could_have_moved(tmp_path):
    text = """(int64[n] ids, uint8[n, 4] pixels, float[n, 4] x) => (float[] y) {
        embedded = Gather(table, ids)
        whole = Cast<to = 1>(pixels) viewed = Identity(whole) scaled = Div(viewed, peak)
        bent = Tanh(x) y = Sum(embedded, scaled, bent)
    }"""
    model = parse(text, table=normal(9, 4), peak=np.float32(255))
    graph = capture(load_model(save(tmp_path, model)))
    assert [value.name for value in first_float_tensors(graph)] == ["embedded", "scaled"]


def test_a_nudged_model_moves_by_what_each_run_asks_and_leaves_whole_numbers(tmp_path):
    text = "(int64[n] ids) => (float[] y) { embedded = Gather(table, ids) y = Neg(embedded) }"
    table = np.float32([0.25, 0.75, 1, LOWEST, -np.inf])
    graph = capture(load_model(save(tmp_path, parse(text, table=-table))))
    copy = NudgedModel(graph, dict.fromkeys(first_float_tensors(graph), 2))
    save_model(copy.model, tmp_path / "nudged.onnx")
    session = Session(tmp_path / "nudged.onnx", SessionSettings(threads=1).literal())

    def run(**amounts):
        return session.run({"ids": np.arange(5), **copy.controls(**amounts)})["y"]

    assert (run() == table).all()
    assert (run(drift=0.5) == table * [2, 2, 1, 1, 1]).all()
    assert (abs(run(jitter=0.5)[:2] - table[:2]) == table[:2] / 2).all()
    assert len(graph.model.graph) == 2

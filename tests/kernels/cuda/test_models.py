"""Real exports, planned for sm_90, through ORT, the launcher and the stand-in driver."""

import numpy as np
import pytest

from fuseline_kernels import targets
from fuseline_kernels.extents import evaluate
from fuseline_planner.graph.capture import capture
from fuseline_planner.loading.load import load_model
from tests.kernels.cuda.standin import CAPABILITIES, ROOT
from tests.planner.building import Workshop, outcomes

FIXTURES = ROOT / "tests" / "fixtures"
MINILM = FIXTURES / "minilm.dynamo.onnx"


def feeds_for(path):
    """Two short sequences, one of them padded."""
    graph, random = capture(load_model(path)), np.random.default_rng(0)
    known = {"batch": 2, "past": 3, "total": 14, "height": 41, "width": 37}
    sizes = {name: known.get(name, 11) for name in graph.symbols}
    feeds = {}
    for value in graph.model.graph.inputs:
        tensor = graph.tensor(value)
        shape = [evaluate(extent, sizes) for extent in tensor.shape]
        array = random.normal(size=shape)
        if "mask" in value.name:
            array = np.ones(shape)
            array[-1, -4:] = 0
        elif tensor.dtype.kind != "f":
            array = random.integers(0, 2 if "type" in value.name else 60, shape)
        feeds[value.name] = array.astype(tensor.dtype)
    return feeds


def test_minilm_planned_for_sm_90_matches_its_source(standin, tmp_path):
    workshop = Workshop(tmp_path, MINILM)
    plan = workshop.build(backend=targets.select("cuda", staged=True)).plan
    assert plan.target == "sm_90"
    assert set(outcomes(plan)) - {"inherited"} == {"applied"}
    standin.launches.clear()
    assert workshop.error(feeds_for(MINILM)) <= plan.verification.tolerance
    assert {launch.entry for launch in standin.launches} >= {"linear", "attention", "norm"}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.onnx")), ids=lambda path: path.stem)
def test_every_fixture_matches_its_source_in_full_precision(backend, tmp_path, path):
    workshop = Workshop(tmp_path, path)
    plan = workshop.build(backend=backend, precision="fp32").plan
    assert set(outcomes(plan)) <= {"applied", "inherited"}
    assert workshop.error(feeds_for(path)) <= plan.verification.tolerance == 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["auto", "fp16", "bf16"])
@pytest.mark.parametrize("name", ["minilm", "smollm_cache", "mixtral", "preprocessed_resnet18"])
def test_reduced_precisions_stay_within_their_tolerance(backend, tmp_path, name, precision):
    workshop = Workshop(tmp_path, FIXTURES / f"{name}.dynamo.onnx")
    plan = workshop.build(backend=backend, precision=precision).plan
    assert set(outcomes(plan)) <= {"applied", "inherited"}
    assert workshop.error(feeds_for(workshop.source)) <= plan.verification.tolerance


def test_on_an_old_card_everything_falls_back_as_expected(standin, tmp_path):
    workshop = Workshop(tmp_path, MINILM)
    backend = targets.select(f"cuda:{CAPABILITIES.index(75)}", staged=True)
    plan = workshop.build(backend=backend).plan
    assert set(outcomes(plan)) - {"inherited"} == {"unavailable"}
    assert plan.counts.unexpected_fallback == 0
    assert workshop.error(feeds_for(MINILM)) <= plan.verification.tolerance

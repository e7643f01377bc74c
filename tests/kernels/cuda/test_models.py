"""Real exports, planned for sm_90, through ORT, the launcher and the stand-in driver."""

import pytest

from benchmarks.conformance.exports import FIXTURES, VARIED, feeds_for
from fuseline_kernels import targets
from tests.kernels.cuda.standin import CAPABILITIES
from tests.planner.building import Workshop, outcomes

MINILM = FIXTURES / "minilm.dynamo.onnx"


def test_minilm_planned_for_sm_90_matches_its_source(standin, tmp_path):
    workshop = Workshop(tmp_path, MINILM)
    plan = workshop.build(backend=targets.select("cuda", staged=True)).plan
    assert plan.target == "sm_90"
    assert set(outcomes(plan)) - {"inherited"} == {"applied"}
    standin.launches.clear()
    assert workshop.error(feeds_for(MINILM)) <= plan.verification.tolerance
    assert {launch.entry for launch in standin.launches} >= {"linear", "attention", "norm"}


def suite(path):
    varied = path.stem.removesuffix(".dynamo") in set(VARIED) - {"mixtral"}  # that takes a minute
    return pytest.param(
        path, id=path.stem, marks=pytest.mark.slow if varied else pytest.mark.exhaustive
    )


@pytest.mark.parametrize("path", [suite(path) for path in sorted(FIXTURES.glob("*.onnx"))])
def test_every_fixture_matches_its_source_in_full_precision(backend, tmp_path, path):
    workshop = Workshop(tmp_path, path)
    plan = workshop.build(backend=backend, precision="fp32").plan
    assert set(outcomes(plan)) <= {"applied", "inherited"}
    assert workshop.error(feeds_for(path)) <= plan.verification.tolerance == 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["auto", "fp16", "bf16"])
@pytest.mark.parametrize("name", VARIED)
def test_reduced_precisions_stay_within_their_tolerance(backend, tmp_path, name, precision):
    workshop = Workshop(tmp_path, FIXTURES / f"{name}.dynamo.onnx")
    plan = workshop.build(backend=backend, precision=precision).plan
    assert set(outcomes(plan)) <= {"applied", "inherited"}
    assert workshop.error(feeds_for(workshop.source)) <= plan.verification.tolerance


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param("minilm", "auto", marks=pytest.mark.slow),
        pytest.param("smollm", "fp16", marks=pytest.mark.exhaustive),
    ],
)
def test_padding_is_skipped(backend, tmp_path, name, precision):
    workshop = Workshop(tmp_path, FIXTURES / f"{name}.dynamo.onnx")
    plan = workshop.build(backend=backend, precision=precision, padding="skip").plan
    assert set(outcomes(plan)) <= {"applied", "inherited"}
    assert plan.padding.skipped and plan.verification.scope == "model"


def test_on_an_old_card_everything_falls_back_as_expected(standin, tmp_path):
    workshop = Workshop(tmp_path, MINILM)
    backend = targets.select(f"cuda:{CAPABILITIES.index(75)}", staged=True)
    plan = workshop.build(backend=backend).plan
    assert set(outcomes(plan)) - {"inherited"} == {"unavailable"}
    assert plan.counts.unexpected_fallback == 0
    assert workshop.error(feeds_for(MINILM)) <= plan.verification.tolerance

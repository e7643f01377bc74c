"""Real exports, planned for sm_90. tests/service/cuda serves those that matter most."""

import pytest

from benchmarks.conformance.exports import FIXTURES, feeds_for
from fuseline_kernels import targets
from tests.kernels.cuda.standin import CAPABILITIES
from tests.planner.building import Workshop, outcomes

exhaustive, slow = pytest.mark.exhaustive, pytest.mark.slow


@pytest.fixture
def verified(card, tmp_path):
    """Builds a fixture with no fallback, checks it against its source, and gives its plan.

    Staged, the nodes that are left to ORT run on the CPU; on the stand-in's card they would fail.
    """
    card.multiprocessors = 2

    def build(name, *, staged, **options):
        workshop = Workshop(tmp_path, FIXTURES / f"{name}.onnx")
        plan = workshop.build(backend=targets.select("cuda", staged=staged), **options).plan
        assert set(outcomes(plan)) <= {"applied", "inherited"}
        feeds = feeds_for(workshop.source)
        if options.get("padding") == "skip":  # it gives zeros at padding, unlike the source
            feeds["attention_mask"][:] = 1
        assert workshop.error(feeds) <= plan.verification.tolerance
        return plan

    return build


@slow
@pytest.mark.parametrize("name", ["smollm_cache.dynamo", "preprocessed_resnet18.dynamo"])
def test_a_cache_and_a_preprocessing_run_on_the_card_in_full_precision(verified, name):
    plan = verified(name, staged=False, precision="fp32")
    assert (plan.placement.copies, plan.verification.tolerance) == (0, 1e-4)


@exhaustive
@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURES.glob("*.onnx")))
def test_every_fixture_matches_its_source_in_full_precision(verified, name):
    assert verified(name, staged=True, precision="fp32").verification.tolerance == 1e-4


@exhaustive
@pytest.mark.parametrize("precision", ["auto", "fp16", "bf16"])
@pytest.mark.parametrize("name", ["smollm_cache", "mixtral", "preprocessed_resnet18"])
def test_reduced_precisions_stay_within_their_tolerance(verified, name, precision):
    assert verified(f"{name}.dynamo", staged=True, precision=precision).target == "sm_90"


@pytest.mark.parametrize(
    ("name", "precision"),
    [pytest.param("minilm", "auto", marks=slow), pytest.param("smollm", "fp16", marks=exhaustive)],
)
def test_padding_is_skipped_by_indices_from_the_host(verified, name, precision):
    plan = verified(f"{name}.dynamo", staged=False, precision=precision, padding="skip")
    assert plan.padding.skipped and plan.verification.scope == "model"
    assert plan.placement.host_nodes and not plan.placement.cuda_graphs


def test_on_an_old_card_everything_falls_back_as_expected(standin, tmp_path):
    workshop = Workshop(tmp_path, FIXTURES / "minilm.dynamo.onnx")
    backend = targets.select(f"cuda:{CAPABILITIES.index(75)}", staged=True)
    plan = workshop.build(backend=backend).plan
    assert set(outcomes(plan)) - {"inherited"} == {"unavailable"}
    assert plan.counts.unexpected_fallback == 0
    assert workshop.error(feeds_for(workshop.source)) <= plan.verification.tolerance

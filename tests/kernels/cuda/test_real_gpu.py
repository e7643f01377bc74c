"""The same checks on a real card: under the test host, and on ORT's own CUDA provider."""

import os
from functools import partial

import onnx
import onnxruntime
import pytest

from benchmarks.conformance.cuda_accuracy import check, load_in_ort
from benchmarks.conformance.cuda_cases import CASES
from benchmarks.conformance.exports import FIXTURES, VARIED, feeds_for
from fuseline_kernels import library_path, targets
from fuseline_kernels.cuda.device import DRIVER_VARIABLE
from fuseline_kernels.support import Unavailable
from fuseline_planner.runtime.cuda_provider import cuda_provider_problem
from tests.planner.building import Workshop, outcomes

pytestmark = pytest.mark.slow


@pytest.fixture
def card():
    if "cuda-tests" in os.environ.get(DRIVER_VARIABLE, ""):
        pytest.skip("no GPU: the driver is the stand-in")
    try:
        return targets.select("cuda")
    except Unavailable as error:
        pytest.skip(f"no GPU: {error}")


@pytest.fixture
def provider(card):
    """With a card there, a provider that does not start is a failure."""
    assert cuda_provider_problem() is None
    return ("CUDAExecutionProvider",)


@pytest.mark.parametrize("precision", ["auto", "fp32", "fp16", "bf16"])
def test_every_kernel_matches_its_reference_on_the_cuda_provider(card, provider, precision):
    work = [(case, card.candidates(case.problem, precision)[0]) for case in CASES.values()]
    card.prepare((case.problem, candidate) for case, candidate in work)
    for case, candidate in work:
        check(card, case, precision, candidate, partial(load_in_ort, providers=provider))


@pytest.mark.parametrize("name", ["linear-aligned", "linear-split", "experts-spread"])
def test_every_candidate_matches_its_reference_under_the_test_host(card, host, name):
    for candidate in card.candidates(CASES[name].problem, "auto"):
        check(card, CASES[name], "auto", candidate, host)


@pytest.mark.parametrize("name", VARIED)
def test_a_model_serves_on_the_cuda_provider(card, provider, tmp_path, name):
    workshop = Workshop(tmp_path, FIXTURES / f"{name}.dynamo.onnx")
    plan = workshop.build(backend=card).plan
    assert plan.runtime.provider == "cuda"
    assert set(outcomes(plan)) <= {"applied", "inherited"}
    assert workshop.error(feeds_for(workshop.source)) <= plan.verification.tolerance


def test_no_tensor_goes_to_the_host_between_partitions(card, provider, tmp_path):
    workshop = Workshop(tmp_path, FIXTURES / "minilm.dynamo.onnx")
    workshop.build(backend=card)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(library_path())
    options.optimized_model_filepath = str(tmp_path / "placed.onnx")
    onnxruntime.InferenceSession(workshop.output / "model.onnx", options, list(provider))
    placed = onnx.load(tmp_path / "placed.onnx", load_external_data=False)
    operators = {node.op_type for node in placed.graph.node}
    assert "CudaProgram" in operators
    assert "MemcpyToHost" not in operators

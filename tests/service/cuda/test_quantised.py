"""Quantised files, and the precision int8, on a card where none of ORT's own kernels can run."""

from typing import NamedTuple

import numpy as np
import pytest

from benchmarks.conformance.exports import FIXTURES, QUANTISED, exact_outputs, feeds_for
from tests.service.cuda.deployment import (
    RUNS_BEFORE_A_REPLAY,
    Deployment,
    assert_only_inputs_and_outputs_cross,
)

pytestmark = pytest.mark.slow


class Case(NamedTuple):
    file: str
    precision: str
    most_launches: int  # for one request; each model has two layers
    rounding: str | None  # the kernel that rounds the rows of each product


CASES = [
    Case("published/minilm.int8", "auto", 33, "round_rows"),
    Case("published/minilm.O2_int8", "auto", 35, "round_rows"),
    Case("published/minilm.static", "auto", 34, "round_rows"),
    Case("published/minilm.q4", "auto", 16, None),
    Case("published/smollm.int8", "auto", 46, "round_rows"),
    Case("published/smollm.genai", "auto", 40, None),
    Case("minilm.dynamo", "int8", 24, "rotate_rows"),
    Case("smollm.dynamo", "int8", 29, "rotate_rows"),
]
SAMPLED = {
    "published/minilm.int8",
    "published/minilm.static",
    "published/smollm.genai",
    "minilm.dynamo",
}
assert {case.file for case in CASES} >= set(QUANTISED)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("deployment")) as deployment:
        yield deployment


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(
            case,
            id=f"{case.file}-{case.precision}",
            marks=() if case.file in SAMPLED else pytest.mark.exhaustive,
        )
        for case in CASES
    ],
)
def case(request, deployment):
    """Served as "it"."""
    options = {"precision": request.param.precision, "tuning": "off"}
    deployment.ignore_present_workers()
    deployment.service.serve("it", path_of(request.param).read_bytes(), options=options)
    yield request.param
    deployment.remove("it")


def path_of(case):
    return FIXTURES / f"{case.file}.onnx"


def test_it_is_verified_and_wholly_on_the_card(deployment, case):
    plan = deployment.service.get("/models/it/plan")
    assert plan["counts"]["fallback"] == 0
    assert plan["verification"]["relative_error"] <= deployment.allowed_error("it")
    assert plan["placement"] == {"host_nodes": [], "copies": 0, "cuda_graphs": True, "reason": None}


def test_a_replay_gives_the_files_own_answer(deployment, case):
    model, feeds = path_of(case).read_bytes(), feeds_for(path_of(case))
    first = deployment.ask("it", model, feeds)
    assert len(first.launches) <= case.most_launches, first.launches
    rounded = first.launches.count(case.rounding)
    assert rounded == (first.launches.count("linear") if case.rounding else 0)

    for _ in range(1, RUNS_BEFORE_A_REPLAY):
        deployment.ask("it", model, feeds)
    feeds["input_ids"] = np.roll(feeds["input_ids"], 1)
    replay, outputs = deployment.ask("it", model, feeds), exact_outputs(model, feeds).values()
    assert (len(replay.graphs), replay.replayed, replay.launches) == (1, first.launches, [])
    assert_only_inputs_and_outputs_cross(replay, feeds, len(outputs))
    if "find_range" in replay.replayed:  # padding to a bucket would change a scale by tensor
        assert sum(copy.size for copy in replay.to_host) == sum(each.nbytes for each in outputs)

"""Real exports through HTTP, on a card where none of ORT's own kernels can run."""

from contextlib import ExitStack
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import onnx
import pytest

from benchmarks.conformance.exports import FIXTURES, WHOLLY_OURS, feeds_for
from tests.service.cuda.deployment import (
    FEW,
    H100,
    RUNS_BEFORE_A_REPLAY,
    Deployment,
    assert_only_inputs_and_outputs_cross,
)
from tests.service.harness import ended, eventually, refused
from tests.service.served import Served

pytestmark = pytest.mark.slow

# For one request. Each transformer has two layers.
LAUNCHES = {
    "minilm.dynamo": 16,
    "minilm.script": 16,
    "published/minilm.optimum": 16,
    "published/minilm.O2": 18,
    "published/minilm.fp16": 17,
    "vit.dynamo": 19,
    "vit.script": 19,
    "gpt2.dynamo": 17,
    "gpt2.script": 17,
    "smollm.dynamo": 20,
    "smollm.script": 20,
    "resnet50.dynamo": 16,
    "resnet50.script": 16,
}
FAMILIES = [f"{name}.dynamo" for name in WHOLLY_OURS]
ENCODERS = ("minilm", "vit")
TOKENS = 16  # a worker pads no text of this length


class Case(NamedTuple):
    file: str
    precision: str = "auto"
    tuning: str = "off"
    multiprocessors: int = FEW

    def __str__(self):
        return "-".join(map(str, self)).replace("/", "-")

    @property
    def launches(self):
        """In half precision, all but MiniLM take one more to convert an input or an output."""
        converts = self.precision in ("fp16", "bf16") and "minilm" not in self.file
        return LAUNCHES[self.file] + converts


EACH_FAMILY = [*map(Case, FAMILIES)]
EACH_EXPORT = [
    *EACH_FAMILY,
    *map(Case, ["minilm.script", "published/minilm.optimum", "published/minilm.O2"]),
    Case("minilm.dynamo", "fp16"),
]
CASES = dict.fromkeys(
    [
        *map(Case, LAUNCHES),
        *(Case(file, precision) for file in FAMILIES for precision in ("fp32", "fp16", "bf16")),
        *(Case(file, tuning="measure") for file in FAMILIES),
        *(Case(file, multiprocessors=H100) for file in FAMILIES),
    ]
)


def for_all_cases(*, sampled):
    """Those that are not sampled are exhaustive."""
    cases = [
        pytest.param(
            case,
            id=str(case),
            marks=() if case in sampled else pytest.mark.exhaustive,
        )
        for case in CASES
    ]
    return pytest.mark.parametrize("export", cases, indirect=True)


class Export:
    """One export, served under the name of its case."""

    def __init__(self, deployment, case):
        self.deployment, self.card = deployment, deployment.card
        self.case, self.name, path = case, str(case), FIXTURES / f"{case.file}.onnx"
        self.model, self._feeds = path.read_bytes(), feeds_for(path)
        self.options = {"precision": case.precision, "tuning": case.tuning}
        deployment.ignore_present_workers()
        self.served = Served(self.service, self.name, self.model, **self.options)

    @property
    def service(self):
        return self.deployment.service

    def feeds(self, rows, seed=0):
        """Each seed gives other values. Every second text ends in padding."""
        random, feeds = np.random.default_rng(seed), {}
        for name, array in self._feeds.items():
            chosen = array[np.arange(rows) % 2]
            if array.ndim == 2:
                chosen = np.pad(chosen, [(0, 0), (0, TOKENS - array.shape[1])], "edge")
            feeds[name] = chosen if "mask" in name else random.permuted(chosen, axis=-1)
        return feeds

    def request(self, feeds):
        return self.deployment.ask(self.name, self.model, feeds)


@pytest.fixture(scope="module")
def deployment_with(tmp_path_factory):
    """By the card's multiprocessors. A server is as dear to start as a build, so it is shared."""
    with ExitStack() as stack:
        yield cache(
            lambda count: stack.enter_context(Deployment(tmp_path_factory.mktemp("card"), count))
        )


@pytest.fixture(scope="module")
def staying():
    """The exports that stay in the store after their own tests, for the one restart."""
    return {}


@pytest.fixture(scope="module")
def export(request, deployment_with, staying):
    case, deployment = request.param, deployment_with(request.param.multiprocessors)
    if staying.pop(case, None):
        deployment.remove(str(case))
    yield (export := Export(deployment, case))
    if case in EACH_FAMILY:
        staying[case] = export
    else:
        deployment.remove(export.name)


def fine_tuned(model):
    proto = onnx.load_from_string(model)
    for tensor in proto.graph.initializer:
        weights = onnx.numpy_helper.to_array(tensor)
        if weights.dtype.kind == "f" and weights.ndim > 1 and min(weights.shape[:2]) > 1:
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights[::-1], tensor.name))
    return proto.SerializeToString()


@for_all_cases(sampled=EACH_EXPORT)
def test_it_is_verified_and_wholly_on_the_card(export):
    plan = export.service.get(f"/models/{export.name}/plan")
    assert plan["counts"]["fallback"] == 0
    assert plan["verification"]["scope"] == "model"
    assert plan["placement"] == {"host_nodes": [], "copies": 0, "cuda_graphs": True, "reason": None}
    assert any(part["timing"] for part in plan["partitions"]) == (export.case.tuning == "measure")


@for_all_cases(sampled=EACH_EXPORT)
def test_a_request_takes_few_launches_and_then_one_launch_of_a_graph(export):
    first = export.request(feeds := export.feeds(2))
    assert_only_inputs_and_outputs_cross(first, feeds)
    assert len(first.launches) == export.case.launches, first.launches
    if any(name in export.case.file for name in ENCODERS):
        starts = [i for i, kernel in enumerate(first.launches) if kernel == "attention"]
        (layer,) = (first.launches[start:end] for start, end in pairwise(starts))
        assert len(layer) <= 7, layer

    for seed in range(1, RUNS_BEFORE_A_REPLAY):
        export.request(export.feeds(2, seed))
    replay = export.request(feeds := export.feeds(2, RUNS_BEFORE_A_REPLAY))
    assert_only_inputs_and_outputs_cross(replay, feeds)
    assert (replay.graphs, replay.replayed) == ([len(first.launches)], first.launches)
    assert not replay.launches and not replay.allocations


@for_all_cases(sampled=EACH_FAMILY)
def test_requests_that_wait_together_run_as_one_batch(export):
    served, one = export.served, export.feeds(1, seed=7)
    shorter = {name: a[:, :5] if a.ndim == 2 else -a for name, a in one.items()}
    before = served.runs()
    with served.busy(one) as pool:
        (waiting,) = served.queue(pool, shorter)
    export.deployment.check(export.name, export.model, shorter, waiting.result())
    assert list(served.runs() - before) == [2, 1 + 2]


@for_all_cases(sampled=EACH_FAMILY)
def test_it_serves_on_after_a_new_version_and_a_sticky_error(export):
    feeds, first = export.feeds(1), export.served.worker
    export.model = fine_tuned(export.model)
    about = export.service.serve(export.name, export.model, options=export.options)
    assert (about["version"], about["plan_cached"]) == (2, True)
    (second,) = export.request(feeds).pids
    eventually(lambda: ended(first))
    assert export.card.held().keys() - export.deployment.bystanders == {second}

    export.card.fault(second)
    refused(export.service.infer(export.name, feeds), 503, "worker_lost")
    assert second not in export.request(feeds).pids
    assert export.served.metric("worker_restarts_total") == 1


@pytest.mark.exhaustive
def test_a_bf16_export_which_ort_can_not_run_replays_and_agrees_with_its_fp32_twin(tmp_path):
    with Deployment(tmp_path) as deployment:
        twin = Export(deployment, Case("published/minilm.optimum"))
        twin.service.serve(twin.name, (FIXTURES / "published/minilm.bf16.onnx").read_bytes())
        *_, replay = (twin.request(twin.feeds(2, seed)) for seed in range(RUNS_BEFORE_A_REPLAY + 1))
    assert len(replay.graphs) == 1 and not replay.launches


def test_each_family_serves_after_a_restart_with_no_new_build(deployment_with, staying):
    deployment = deployment_with(FEW)
    exports = [staying.get(case) or Export(deployment, case) for case in EACH_FAMILY]
    deployment.restart()
    for export in exports:
        assert export.request(export.feeds(1)).kernels
    assert deployment.service.metric("fuseline_build_seconds_count") == 0

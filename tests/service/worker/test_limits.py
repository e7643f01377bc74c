"""Requests that would take all memory, or never end, cost themselves and nothing else."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.service.harness import adder, eventually, expect, parse, refused, running

MIB = 2**20
LIMITS = {"FUSELINE_MAX_WORKER_BYTES": str(400 * MIB), "FUSELINE_MAX_RESPONSE_BYTES": str(MIB)}

# Each input sets how many numbers one operator makes. `echo` returns those of `shown`.
GREEDY = parse("""
    g (int64[1] fill, int64[1] expand, int64[1] tile, int64 count, int64 grow, int64 spin,
       int64[1] shown) => (float total, float[n] echo)
        <float[1] one = {1}, int64 zero = {0}, int64 step = {1}, bool go = {1},
         int64[1] block = {1000000}> {
        filled = ConstantOfShape<value = float[1] {1}>(fill)
        expanded = Expand(one, expand)
        tiled = Tile(one, tile)
        counted = Range(zero, count, step)
        grown = Loop(grow, go, one) <body = more (int64 i, bool on, float[k] small)
            => (bool again, float[m] large) {
                again = Identity(on)
                extra = Expand(one, block)
                large = Concat<axis = 0>(small, extra)
            }>
        spun = Loop(spin, go, one) <body = turn (int64 j, bool still, float[1] before)
            => (bool yet, float[1] after) { yet = Identity(still)  after = Identity(before) }>
        a = ReduceMax<keepdims = 0>(filled)
        b = ReduceMax<keepdims = 0>(expanded)
        c = ReduceMax<keepdims = 0>(tiled)
        least = ReduceMin<keepdims = 0>(counted)
        d = Cast<to = 1>(least)
        e = ReduceMax<keepdims = 0>(grown)
        f = ReduceMax<keepdims = 0>(spun)
        total = Sum(a, b, c, d, e, f)
        echo = Expand(one, shown)
    }
""")
MODEST = {"fill": [1], "expand": [1], "tile": [1], "count": 1, "grow": 0, "spin": 1, "shown": [1]}


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    with running(tmp_path_factory.mktemp("limited"), environment=LIMITS) as service:
        service.serve("bystander", adder(1))
        (service.bystander,) = service.children()
        service.serve("greedy", GREEDY, samples=[json.dumps(MODEST)])
        yield service


def assert_unharmed(service):
    assert service.answer("greedy", MODEST) == 5
    assert service.answer("bystander", {"x": [1]}) == [2]
    assert service.bystander in service.children()
    assert service.metric("fuseline_runtime_fallbacks_total") == 0


@pytest.mark.parametrize(
    "greed",
    [
        {"fill": [2**29]},
        {"fill": [2**50]},
        pytest.param({"expand": [2**29]}, marks=pytest.mark.slow),
        pytest.param({"tile": [2**29]}, marks=pytest.mark.slow),
        pytest.param({"count": 2**28}, marks=pytest.mark.slow),
        pytest.param({"grow": 2**62}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_run_past_the_workers_memory_costs_that_request(limited, greed):
    response = limited.infer("greedy", MODEST | greed)
    refused(response, 413, "out_of_memory", "400 MiB", "FUSELINE_MAX_WORKER_BYTES")
    assert_unharmed(limited)


def test_an_endless_loop_costs_that_request(limited):
    response = limited.infer("greedy", MODEST | {"spin": 2**62}, timeout_ms=100)
    refused(response, 504, "deadline_exceeded", "timeout_ms")
    assert_unharmed(limited)


@pytest.mark.slow
def test_an_idle_worker_gives_back_what_a_large_run_took(limited):
    assert_unharmed(limited)
    (worker,) = limited.children() - {limited.bystander}
    before = worker.memory_info().rss
    assert limited.answer("greedy", MODEST | {"fill": [50 * MIB]}) == 5
    eventually(lambda: worker.memory_info().rss < before + 50 * MIB)
    assert worker in limited.children()


def test_outputs_past_the_limit_are_refused_unless_they_are_left_out(limited):
    large = MODEST | {"shown": [MIB // 4]}
    words = ("1,048,580 bytes", "1 MiB", "FUSELINE_MAX_RESPONSE_BYTES")
    refused(limited.infer("greedy", large), 413, "response_too_large", *words)
    assert len(limited.answer("greedy", large, outputs=["echo"])) == MIB // 4


def test_a_split_request_is_refused_for_its_whole_answer_after_its_first_piece(limited):
    runs = limited.metric("fuseline_batch_rows_count", model="bystander")
    response = limited.infer("bystander", {"x": np.zeros(MIB // 8 + 1, int)})
    refused(response, 413, "response_too_large", "1,048,584 bytes")
    assert limited.metric("fuseline_batch_rows_count", model="bystander") <= runs + 2
    assert limited.answer("bystander", {"x": np.zeros(MIB // 8, int)}).all()


def test_the_system_ends_a_worker_before_the_service_when_memory_runs_out(limited):
    def score(process):
        return int(Path(f"/proc/{process.pid}/oom_score_adj").read_text())

    assert score(limited.process) < score(limited.bystander) == 1000


@pytest.mark.slow
def test_a_model_that_does_not_fit_a_worker_is_refused_at_upload(tmp_path):
    with running(tmp_path, environment={"FUSELINE_MAX_WORKER_BYTES": str(MIB)}) as service:
        response = service.upload("large", adder(1))
        refused(response, 413, "out_of_memory", "the model needs", "FUSELINE_MAX_WORKER_BYTES")
        assert not service.children()
        expect(service.http.get("/models/large"), 404)

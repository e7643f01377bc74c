"""Batches in a real service. A worker is paused, so that what waits for it is certain."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from tests.planner.building import FIXTURES
from tests.service.harness import (
    adder,
    encoder,
    error_against_source,
    expect,
    parse,
    refused,
    tokens,
)
from tests.service.served import Served
from tests.suites import sampled

LOOK_UP = parse("""
    g (int64[n, k] ids) => (float[n, k] found, int64[n, k] next)
        <float[4] table = {10, 11, 12, 13}, int64 one = {1}>
    { found = Gather(table, ids)  next = Add(ids, one) }
""")
GATED = parse("""
    g (float[n, k] a, float[n, k] b) => (float[n, k] y)
    { s = Add(a, b)  t = Tanh(s)  y = Mul(t, a) }
""")
ZIPPED = parse("""
    g (float[n, 2] x) => (float[n, 2] y, seq(map(string, float)) maps)
    { y = Neg(x)  maps = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "}, {"]>(x) }
""")


@pytest.fixture(scope="module")
def look_up(service):
    return Served(service, "batched-look-up", LOOK_UP)


@pytest.fixture(scope="module")
def text(service):
    return Served(service, "batched-text", encoder())


def data(future, name="found"):
    return expect(future.result(), 200)["outputs"][name]["data"]


def first_output(future):
    output, *_ = expect(future.result(), 200)["outputs"].values()
    return np.reshape(output["data"], output["shape"])


def test_what_comes_while_the_worker_is_busy_runs_as_one_batch(look_up):
    before = look_up.runs()
    with look_up.busy({"ids": [[0]]}) as pool:
        both, one, wider = look_up.queue(
            pool,
            {"ids": [[1], [2]]},
            ({"ids": [[3]]}, {"outputs": ["next"]}),
            {"ids": [[3, 0]]},
        )
    assert (data(both), data(both, "next"), data(wider)) == ([11, 12], [2, 3], [13, 10])
    assert one.result().json()["outputs"] == {
        "next": {"datatype": "INT64", "shape": [1, 1], "data": [4]}
    }
    assert list(look_up.runs() - before) == [3, 1 + 4 + 1]


def test_one_bad_request_fails_alone_and_its_mates_still_share_a_run(look_up):
    before = look_up.runs()
    with look_up.busy({"ids": [[0]]}) as pool:
        first, bad, last = look_up.queue(pool, *({"ids": [[n]]} for n in (1, 99, 2)))
    assert (data(first), data(last)) == ([11], [12])
    refused(bad.result(), 400, "invalid_input", "input 'ids' holds 99", "4 rows")
    assert list(look_up.runs() - before) == [2, 1 + 3]
    assert look_up.metric("runtime_fallbacks_total") == 0


def test_a_bad_row_fails_its_split_request_and_the_error_says_where(service, look_up):
    look_up.set(max_batch_tokens=2)
    before, response = look_up.runs(), service.infer(look_up.name, {"ids": [[0]] * 3 + [[99]] * 9})
    look_up.set(max_batch_tokens=None)
    refused(response, 400, "invalid_input", "rows 2 to 3 of 12")
    assert list(look_up.runs() - before) == [1, 2]


@pytest.mark.slow
def test_the_source_model_serves_requests_one_by_one_and_only_they_count(service):
    gated = Served(service, "batched-gate", GATED)
    even, uneven = {"a": [[1, 2]], "b": [[0, 0]]}, {"a": [[1, 2]], "b": [[0]]}
    with gated.busy(even) as pool:
        answers = gated.queue(pool, uneven, even, uneven)
    for answer in answers:
        np.testing.assert_allclose(data(answer, "y"), np.tanh([1, 2]) * [1, 2], rtol=1e-5)
    assert gated.metric("runtime_fallbacks_total") == 2
    assert list(gated.runs()) == [4, 5]


def test_expired_and_cancelled_requests_are_dropped_before_they_run(service, look_up):
    before, inputs = look_up.runs(), {"ids": [[1]] * 5}
    with look_up.busy({"ids": [[0]]}):
        refused(service.infer(look_up.name, inputs, timeout_ms=20), 504, "deadline_exceeded")
        with service.unanswered(look_up.name, inputs):
            look_up.waiting(2)
        look_up.waiting(1)
    assert list(look_up.runs() - before) == [2, 2]


def test_the_queue_is_bounded_by_requests_and_not_by_batches(service, look_up):
    look_up.set(max_queue=3)
    with look_up.busy(inputs := {"ids": [[0]]}) as pool:
        admitted = look_up.queue(pool, inputs, inputs)
        shed = service.infer(look_up.name, inputs)
        look_up.set(max_queue=256)
    refused(shed, 429, "queue_full")
    assert [data(each) for each in admitted] == [[10], [10]]


def test_texts_of_near_lengths_share_a_batch_and_get_the_sources_answers(service, text):
    before, requests = text.runs(), [tokens([9]), tokens([12, 7]), tokens([11])]
    left_padded = {name: array[:, ::-1] for name, array in tokens([10, 6]).items()}
    with text.busy(tokens([10])) as pool:
        answers = text.queue(pool, *requests, left_padded)
    for inputs, answer in zip([*requests, left_padded], answers, strict=True):
        assert error_against_source(first_output(answer), text.model, inputs) < 1e-4
    assert list(text.runs() - before) == [3, 1 + 5 + 2]


def assert_each_gets_its_own_answer(served, requests):
    """They are sent while the worker is busy, and must run as one batch."""
    before = served.runs()
    first, *others = (
        {name: {"shape": x.shape, "data": x.ravel().tolist()} for name, x in inputs.items()}
        for inputs in requests
    )
    with served.busy(first) as pool:
        answers = served.queue(pool, *others)
    assert list(served.runs() - before) == [2, 1 + len(requests)]
    source = onnxruntime.InferenceSession(served.model, providers=["CPUExecutionProvider"])
    for inputs, answer in zip(requests[1:], answers, strict=True):
        outputs = expect(answer.result(), 200)["outputs"].values()
        for output, expected in zip(outputs, source.run(None, inputs), strict=True):
            assert output["shape"] == list(expected.shape)
            error = np.linalg.norm(output["data"] - expected.ravel())
            assert error < (5e-3 if "fp16" in served.name else 1e-4) * np.linalg.norm(expected)
    assert served.metric("runtime_fallbacks_total") == 0


@pytest.mark.parametrize("form", sampled(["optimum", "O2", "fp16"], fast=["optimum"]))
def test_texts_of_mixed_lengths_share_a_batch_on_optimums_encoders(service, form):
    model = (FIXTURES / "published" / f"minilm.{form}.onnx").read_bytes()
    names = "input_ids", "attention_mask", "token_type_ids"
    requests = [tokens([length], names) for length in (9, 12, 7, 11, 8, 10)]
    assert_each_gets_its_own_answer(Served(service, f"batched-{form}", model), requests)


@pytest.mark.slow
def test_prompts_of_mixed_lengths_share_a_batch_on_optimums_decoder(service):
    model = (FIXTURES / "published" / "smollm.optimum.onnx").read_bytes()
    served, random = Served(service, "batched-decoder", model), np.random.default_rng(0)

    def prompt(past, length):
        names = (f"past_key_values.{n}.{kind}" for n in range(2) for kind in ("key", "value"))
        return {
            "input_ids": random.integers(1, 60, (1, length)),
            "attention_mask": np.ones((1, past + length), np.int64),
            "position_ids": np.arange(past, past + length)[None],
            **{name: random.standard_normal((1, 2, past, 8), np.float32) for name in names},
        }

    for past in (0, 3):
        assert_each_gets_its_own_answer(served, [prompt(past, n) for n in (5, 7, 1, 4, 6)])


@pytest.mark.slow
def test_a_list_of_maps_is_split_among_requests_and_gathered_from_pieces(service):
    zipped = Served(service, "batched-maps", ZIPPED)
    with zipped.busy({"x": [[0, 0]]}) as pool:
        two, one, plain = zipped.queue(
            pool,
            {"x": [[1, 2], [3, 4]]},
            ({"x": [[5, "Infinity"]]}, {"outputs": ["maps"]}),
            ({"x": [[7, 8]]}, {"outputs": ["y"]}),
        )
    assert data(two, "maps") == [{"a": 1, "}, {": 2}, {"a": 3, "}, {": 4}]
    assert data(one, "maps") == [{"a": 5, "}, {": np.inf}]
    assert data(plain, "y") == [-7, -8] and list(plain.result().json()["outputs"]) == ["y"]
    assert list(zipped.runs()) == [2, 1 + 5]

    zipped.set(max_batch_tokens=1)  # 64 rows
    answer = expect(service.infer(zipped.name, {"x": [[n, 0] for n in range(150)]}), 200)
    assert [row["a"] for row in answer["outputs"]["maps"]["data"]] == list(range(150))
    assert list(zipped.runs()) == [2 + 3, 6 + 150]


@pytest.mark.slow
def test_where_padding_is_skipped_far_lengths_share_a_batch_and_only_tokens_cost(service):
    packed = Served(service, "batched-packed", encoder(), padding="skip")
    short, long, sparse = tokens([3]), tokens([40]), tokens([100, *[5] * 15])
    with packed.busy(tokens([10])) as pool:
        answers = packed.queue(pool, short, long)
    for inputs, answer in zip((short, long), answers, strict=True):
        assert error_against_source(first_output(answer), packed.model, inputs) < 1e-4
    assert not service.answer(packed.name, sparse)[sparse["attention_mask"] == 0].any()
    assert list(packed.runs()) == [3, 1 + 3 + 16]


def test_large_requests_run_in_pieces_within_the_budget(service, look_up):
    assert look_up.set(max_batch_tokens=4)["max_batch_tokens"] == 4
    before, ids = look_up.runs(), np.arange(200).reshape(-1, 2) % 4
    with look_up.busy({"ids": [[0]]}) as pool:
        large, small = look_up.queue(pool, {"ids": ids}, {"ids": [[1, 2, 3]]})
        later = look_up.queue(pool, {"ids": ids})
    assert look_up.set(max_batch_tokens=None)["max_batch_tokens"] == 512
    assert data(large) == data(*later) == list(ids.ravel() + 10)
    assert data(small) == [11, 12, 13]
    assert list(look_up.runs() - before) == [2 + 50 + 1 + 50, 2 + 100 + 1 + 100]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_under_concurrent_requests_of_mixed_sizes_each_client_gets_its_own_answer(service, workers):
    name = f"mixed-{workers}"
    service.serve(name, adder(5))
    settings = {"max_batch_tokens": 2, "workers": workers}  # 128 rows
    expect(service.http.patch(f"/models/{name}", json=settings), 200)

    def client(own):
        sizes = np.random.default_rng(own).choice([0, 1, 1, 3, 60, 128, 129, 700], 20)
        for turn, size in enumerate(sizes):
            x = own * 10**6 + turn * 10**3 + np.arange(size)
            answer = service.answer(name, {"x": {"shape": [len(x)], "data": x.tolist()}})
            np.testing.assert_array_equal(answer, x + 5)
        return np.maximum(sizes, 1).sum()

    with ThreadPoolExecutor(12) as pool:
        rows = sum(pool.map(client, range(12)))
    assert service.metric("fuseline_batch_rows_sum", model=name) == rows
    runs = service.metric("fuseline_batch_rows_count", model=name)
    assert service.metric("fuseline_batch_rows_bucket", model=name, le="128.0") == runs
    expect(service.http.delete(f"/models/{name}"), 204)


@pytest.mark.slow
def test_a_text_that_is_too_long_fails_alone_and_counts_as_no_fallback(service):
    bert = Served(service, "batched-bert", (FIXTURES / "minilm.script.onnx").read_bytes())
    bert.set(max_batch_tokens=1000)
    before, requests = bert.runs(), [tokens([160]), tokens([161]), tokens([159])]
    with bert.busy(tokens([4])) as pool:
        first, too_long, last = bert.queue(pool, *requests)
    refused(too_long.result(), 400, "invalid_input", "'input_ids'", "too long", "has 160")
    for inputs, answer in ((requests[0], first), (requests[2], last)):
        assert error_against_source(first_output(answer), bert.model, inputs) < 1e-4
    assert list(bert.runs() - before) == [3, 1 + 1 + 2]
    for name in ("runtime_fallbacks_total", "fallback_executions_total", "plan_fallbacks"):
        assert bert.metric(name) == 0

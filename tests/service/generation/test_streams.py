"""Streams beside each other, in a small cache, and through faults and swaps."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import openai
import pytest

from tests import decoders
from tests.decoders import prompt
from tests.service.harness import eventually, expect, paused
from tests.text_models import upload_folder

STOCK = decoders.Stock(decoders.load())
PAGE_BYTES = 32 * 384


def greedy(chat, name, ids, count, **more):
    asked = {"prompt": ids, "max_tokens": count, "temperature": 0, "logprobs": 0} | more
    return chat.openai.completions.create(model=name, extra_body={"ignore_eos": True}, **asked)


def logprobs(ids, count):
    """Of the source's greedy answer. Equal ones tell equal tokens, whatever they spell."""
    logits = STOCK.logits(ids + STOCK.greedy(ids, count))[len(ids) - 1 : -1].astype(float)
    return pytest.approx(logits.max(1) - np.logaddexp.reduce(logits, axis=1), abs=1e-4)


@contextmanager
def own_model(chat, **options):
    before = chat.children()
    expect(upload_folder(chat, "own", chat.folder, **options), 201)
    (worker,) = (p for p in chat.children() - before if "worker" in " ".join(p.cmdline()))
    yield worker
    expect(chat.http.delete("/models/own"), 204)


def long_stream(chat):
    """Its 128 answers take turns in a small cache, so it lasts for seconds."""
    stream = greedy(chat, "own", prompt(3), 150, stream=True, n=128)
    next(stream)
    return stream


def cache(chat, state):
    return chat.metric("fuseline_kv_cache_bytes", model="own", state=state)


@pytest.mark.parametrize("pages", [5, pytest.param(200, marks=pytest.mark.slow)])
def test_clients_get_their_own_answers_in_a_cache_of_any_size(chat, pages):
    prompts = [prompt(40, 1) + prompt(n) for n in (1, 30, 60)] + [prompt(n) for n in (2, 31, 90)]
    with (
        own_model(chat, max_cache_bytes=pages * PAGE_BYTES) as worker,
        ThreadPoolExecutor(6) as pool,
    ):
        with paused(worker):
            answers = pool.map(lambda ids: greedy(chat, "own", ids, 45), prompts)
            eventually(lambda: chat.metric("fuseline_queue_depth", model="own") == len(prompts))
        for ids, answer in zip(prompts, answers, strict=True):
            assert answer.choices[0].logprobs.token_logprobs == logprobs(ids, 45)
        steps, rows = (
            chat.metric(f"fuseline_batch_rows_{n}", model="own") for n in ("count", "sum")
        )
        assert (rows / steps > 4) == (pages == 200)
        assert cache(chat, "used") == 0
        assert cache(chat, "reusable") + cache(chat, "free") == pages * PAGE_BYTES


def test_a_later_turn_reuses_the_whole_pages_of_its_history(chat):
    first = prompt(50, 7)
    history = first + STOCK.greedy(first, 20) + prompt(5)
    assert greedy(chat, "chat", first, 20).usage.prompt_tokens_details.cached_tokens == 0
    later = greedy(chat, "chat", history, 10)
    assert later.usage.prompt_tokens_details.cached_tokens == 64
    assert later.choices[0].logprobs.token_logprobs == logprobs(history, 10)


@pytest.mark.slow
def test_a_prompt_past_a_small_cache_is_told_the_option(chat):
    with own_model(chat, max_cache_bytes=PAGE_BYTES):
        with pytest.raises(openai.BadRequestError, match=r"40 tokens.* holds 32 .*max_cache_bytes"):
            greedy(chat, "own", prompt(40), 1)
        assert greedy(chat, "own", prompt(30), 9).usage.completion_tokens == 2


def test_infer_gets_its_turn_and_a_client_that_leaves_frees_its_pages(chat):
    empty = {"shape": [1, 2, 0, 8], "data": []}
    inputs = {f"past_key_values.{n}.{kind}": empty for n in (0, 1) for kind in ("key", "value")}
    inputs |= {"input_ids": [[3, 4]], "attention_mask": [[1, 1]], "position_ids": [[0, 1]]}
    with own_model(chat, max_cache_bytes=5 * PAGE_BYTES):
        with long_stream(chat):
            np.testing.assert_allclose(
                chat.answer("own", inputs)[0], STOCK.logits([3, 4]), atol=1e-4
            )
            assert cache(chat, "used") > 0
        eventually(lambda: cache(chat, "used") == 0)
        assert chat.metric("fuseline_tokens_total", model="own", direction="output") < 128 * 150 / 2


@pytest.mark.slow
def test_a_killed_worker_ends_its_streams_with_an_error_and_comes_back(chat):
    with own_model(chat, max_cache_bytes=5 * PAGE_BYTES) as worker:
        stream = long_stream(chat)
        worker.kill()
        with pytest.raises(openai.APIError, match="was killed"):
            list(stream)
        answer = greedy(chat, "own", prompt(4), 5)
        assert answer.choices[0].logprobs.token_logprobs == logprobs(prompt(4), 5)


def test_a_stalled_worker_meets_the_deadline_and_a_full_queue_refuses(chat):
    with own_model(chat) as worker, paused(worker):
        body = {"model": "own", "prompt": "a", "stream": True, "timeout_ms": 50}
        assert expect(chat.http.post("/v1/completions", json=body), 504)
        expect(chat.http.patch("/models/own", json={"max_queue": 1}), 200)
        content = json.dumps({"model": "own", "prompt": "a"}).encode()
        with chat.connect() as waiting:
            head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(content)}\r\n"
            waiting.sendall(f"{head}Authorization: Bearer infer-key\r\n\r\n".encode() + content)
            eventually(lambda: chat.metric("fuseline_queue_depth", model="own") == 1)
            assert expect(chat.http.post("/v1/completions", json=body), 429)
        eventually(lambda: chat.metric("fuseline_queue_depth", model="own") == 0)


@pytest.mark.slow
def test_waiting_for_pages_counts_against_the_requests_deadline_but_not_the_models(chat):
    with own_model(chat, max_cache_bytes=5 * PAGE_BYTES):
        expect(chat.http.patch("/models/own", json={"timeout_ms": 1000}), 200)
        with long_stream(chat):
            body = {"model": "own", "prompt": "a", "timeout_ms": 50}
            assert expect(chat.http.post("/v1/completions", json=body), 504)
            assert greedy(chat, "own", prompt(4), 2).usage.completion_tokens == 2


@pytest.mark.slow
def test_a_new_version_lets_running_streams_finish(chat):
    with own_model(chat, max_cache_bytes=20 * PAGE_BYTES) as worker:
        stream = long_stream(chat)
        with paused(worker):
            old = chat.http.get("/models/own").json()["default_version"]
            assert expect(upload_folder(chat, "own", chat.folder), 201)["default_version"] > old
            assert greedy(chat, "own", prompt(4), 2).usage.completion_tokens == 2
        assert sum(chunk.choices[0].finish_reason == "length" for chunk in stream) == 128
        eventually(lambda: not worker.is_running())

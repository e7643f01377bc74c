"""Generating on the stand-in card: the cache stays there, and steps replay from graphs."""

import numpy as np
import pytest

from tests import decoders
from tests.service.cuda.deployment import RUNS_BEFORE_A_REPLAY, Deployment
from tests.service.harness import expect
from tests.text_models import upload_folder

pytestmark = pytest.mark.slow

PAGE_BYTES = 32 * 384


def test_steps_replay_from_graphs_and_only_ids_and_logits_cross(tmp_path):
    model, ids = decoders.load(), decoders.prompt(35)
    with Deployment(tmp_path) as deployment:
        service, folder = deployment.service, decoders.export(tmp_path / "chat", model)
        options = {"precision": "fp32", "max_cache_bytes": 8 * PAGE_BYTES}
        expect(upload_folder(service, "chat", folder, **options), 201)
        text = service.get("/models/chat/plan")["text"]
        assert text["tasks"] == ["generate"], text["reason"]
        assert text["generation"]["cuda_graphs"]

        def complete(count):
            asked = {"prompt": ids, "max_tokens": count, "temperature": 0, "logprobs": 0}
            answer = service.http.post("/v1/completions", json=asked | {"ignore_eos": True})
            return expect(answer, 200)["choices"][0]["logprobs"]["token_logprobs"]

        for _ in range(RUNS_BEFORE_A_REPLAY + 1):  # the first has no prefix to reuse
            complete(2)
        deployment.card.activity()
        found, activity = complete(6), deployment.card.activity()

    stock = decoders.Stock(model)
    logits = stock.logits(ids + stock.greedy(ids, 6))[len(ids) - 1 : -1].astype(float)
    assert found == pytest.approx(logits.max(1) - np.logaddexp.reduce(logits, axis=1), abs=1e-4)
    assert (len(activity.graphs), activity.launches, activity.on_device) == (6, [], [])
    assert [copy.size for copy in activity.to_host] == [decoders.VOCABULARY * 4] * 6
    assert max(copy.size for copy in activity.to_device) <= 5 * 256  # five aligned inputs

"""`precision: int8`, uploaded and asked over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.service.harness import UNTUNED, error_against_source, expect, tokens
from tests.service.test_published_files import ENCODER_INPUTS, published

INT8 = UNTUNED | {"precision": "int8"}


@pytest.mark.parametrize("form", ["int8", pytest.param("optimum", marks=pytest.mark.slow)])
def test_an_answer_is_near_the_float_models_whatever_shares_its_batch(service, form):
    name = f"rounded.{form}"
    service.serve(name, published(f"minilm.{form}"), options=INT8)
    plan = service.get(f"/models/{name}/plan")
    assert {part["precision"] for part in plan["partitions"]} == {"int8", None}
    assert 0 < plan["verification"]["relative_error"] < plan["verification"]["tolerance"] == 8e-2
    assert (plan["batching"]["enabled"], plan["suggestion"]) == (True, None)

    batch = tokens([9] * 6, ENCODER_INPUTS)
    together = service.answer(name, batch)
    assert error_against_source(together, published("minilm.optimum"), batch) < 8e-2
    rows = [{key: x[[row]] for key, x in batch.items()} for row in range(6)]
    with ThreadPoolExecutor(len(rows)) as pool:
        apart = list(pool.map(lambda row: service.answer(name, row), rows))
    np.testing.assert_array_equal(np.concatenate(apart), together)
    assert service.metric("fuseline_runtime_fallbacks_total", model=name) == 0


@pytest.mark.slow
def test_following_the_plans_suggestion_turns_batching_on(service):
    service.serve("suggested", published("minilm.int8"))
    plan = service.get("/models/suggested/plan")
    assert '"precision": "int8"' in plan["suggestion"]
    assert not plan["batching"]["enabled"]
    expect(service.http.post("/models/suggested/replan", json=INT8), 201)
    assert service.get("/models/suggested/plan")["batching"]["enabled"]

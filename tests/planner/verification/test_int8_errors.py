import math

import numpy as np
import pytest

from fuseline_planner.contract.batching import Padding
from fuseline_planner.verification.int8_errors import int8_errors

CACHE = ("key", "value")
PADDING = Padding(
    mask="mask",
    inputs=("mask",),
    outputs={"logits": 1, "key": 2, "value": 2},
    skipped=False,
    extensible=True,
    note="",
)
# Two cached tokens and three new ones, of which the first is hidden.
FEEDS = {"mask": np.array([[1, 1, 0, 1, 1]]), "past": np.ones((1, 2, 2, 4), "f")}


def answer():
    return {"logits": np.ones((1, 3, 8), "f")} | {n: np.ones((1, 2, 5, 4), "f") for n in CACHE}


def test_a_masked_token_counts_only_where_it_must_be_zero():
    actual = answer()
    actual["logits"][:, 0] = actual["key"][:, :, 2] = 9
    assert set(int8_errors(actual, answer(), FEEDS, PADDING).values()) == {0}
    skipped = PADDING.model_copy(update={"skipped": True})
    assert int8_errors(actual, answer(), FEEDS, skipped)["logits"] > 1


@pytest.mark.parametrize("padding", [PADDING, None])
def test_the_layers_of_a_cache_count_as_one_output(padding):
    actual = answer()
    actual["logits"] *= 1.02
    actual["value"] *= 1.1
    expected = {"logits": 0.02} | dict.fromkeys(CACHE, 0.1 / math.sqrt(2))
    assert int8_errors(actual, answer(), FEEDS, padding) == pytest.approx(expected, rel=1e-4)

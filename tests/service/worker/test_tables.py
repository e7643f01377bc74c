"""Requests that reach past an embedding or a position table."""

import re

import numpy as np
import pytest

from fuseline_planner.contract.errors import InvalidInput
from fuseline_service.worker.runner import Runner
from fuseline_service.worker.tables import PastTheTable, Tables
from tests.planner.building import FIXTURES, Workshop, normal, parse

POSITIONS = 160  # in the fixtures, whose vocabularies have 64 words


def without_its_source(shop):
    return Runner(shop.output, lambda: pytest.fail("the source model was loaded"), threads=1)


def text(length, rows=2):
    return {name: np.ones((rows, length), np.int64) for name in ("input_ids", "attention_mask")}


def real(export, padding="keep", fast=False):
    marks = [] if fast else [pytest.mark.slow]
    return pytest.param((export, padding), id=f"{export}-{padding}", marks=marks)


@pytest.fixture(
    scope="module",
    params=[
        real("minilm.dynamo", fast=True),
        real("minilm.script"),
        real("minilm.dynamo", "skip"),
        real("minilm.script", "skip"),
        real("gpt2.dynamo"),
        real("gpt2.script", fast=True),
    ],
)
def exported(request, tmp_path_factory):
    export, padding = request.param
    shop = Workshop(tmp_path_factory.mktemp("tables"), FIXTURES / f"{export}.onnx")
    shop.build(padding=padding)
    return shop


@pytest.mark.parametrize("word", [64, -65, 2**62])
def test_an_index_past_the_vocabulary_is_named_with_its_input_and_place(exported, word):
    inputs = text(5, rows=3)
    inputs["input_ids"][1, 3] = word
    said = f"input 'input_ids' holds {word} at [1, 3], but it indexes a table of 64 rows"
    with pytest.raises(PastTheTable, match=re.escape(said)) as refusal:
        without_its_source(exported).run(inputs)
    assert refusal.value.rows == [1]


@pytest.mark.parametrize("length", [POSITIONS + 1, 2 * POSITIONS])
def test_a_text_past_the_position_table_is_refused_as_too_long(exported, length):
    said = f"'input_ids' of shape [2, {length}] is too long: it needs {length} positions, but"
    with pytest.raises(PastTheTable, match=re.escape(said) + f".* has {POSITIONS}"):
        without_its_source(exported).run(text(length))


def test_the_last_word_and_the_last_position_are_served(exported):
    inputs = text(POSITIONS)
    inputs["input_ids"][0, -1] = 63
    Tables(exported.output / "model.onnx").check(inputs, failed=True)
    assert exported.error(inputs) < 1e-4


PLACED = """(int64[batch, seq] ids) => (float[] y)
    <int64 zero = {0}, int64 one = {1}, int64[1] first = {0}> {
    size = Shape<start = 1, end = 2>(ids)
    length = Squeeze(size)
    %s
    words = Gather(vocabulary, ids)
    sum = Add(words, places)
    y = LayerNormalization(sum, scale)
}"""
SPELLINGS = {
    "sliced": "places = Slice(table, first, size, first)",
    "ranged": "at = Range(zero, length, one)  places = Gather(table, at)",
    "counted": """padding = Equal(ids, zero)  real = Not(padding)  ones = Cast<to = 7>(real)
        at = CumSum(ones, one)  places = Gather(table, at)""",
}


def placed(folder, spelling):
    weights = {"vocabulary": normal(20, 32), "table": normal(12, 32), "scale": normal(32)}
    shop = Workshop(folder, parse(PLACED % SPELLINGS[spelling], **weights))
    assert shop.build(samples=[{"ids": [[1, 2, 3]]}]).plan.counts.applied == 1
    return shop


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_table_that_feeds_one_of_our_kernels_is_never_read_past_its_end(tmp_path, spelling):
    shop = placed(tmp_path, spelling)
    assert shop.error({"ids": np.ones((2, 11), np.int64)}) < 1e-5
    for length in (13, 24):
        with pytest.raises(PastTheTable, match=r"'ids' .* too long.* has 12"):
            without_its_source(shop).run({"ids": np.ones((2, length), np.int64)})


def test_indices_can_be_checked_before_a_run_as_cuda_needs(tmp_path):
    tables = Tables(placed(tmp_path, "ranged").output / "model.onnx")
    tables.check({"ids": np.full((1, 12), 19)}, failed=False)
    for ids, said in [(np.full((1, 12), 20), "holds 20"), (np.full((1, 13), 19), "too long")]:
        with pytest.raises(PastTheTable, match=said):
            tables.check({"ids": ids}, failed=False)


def test_an_index_that_is_computed_names_the_input_behind_it(tmp_path):
    model = """(int64[n] ids) => (float[] y) <int64 offset = {5}> {
        at = Add(ids, offset)
        y = Gather(table, at)
    }"""
    (shop := Workshop(tmp_path, parse(model, table=normal(8, 4)))).build()
    with pytest.raises(InvalidInput, match=r"input 'ids' leads to the index 9, outside .* 8 rows"):
        without_its_source(shop).run({"ids": np.int64([0, 4])})


def test_a_slice_that_may_end_early_does_not_keep_a_request_from_the_source(tmp_path):
    model = """(float[n, 32] x, float[n, 32] skip) => (float[] y, float[] head)
        <int64[1] first = {0}> {
        size = Shape<end = 1>(x)
        head = Slice(table, first, size, first)
        sum = Add(x, skip)
        y = LayerNormalization(sum, scale)
    }"""
    (shop := Workshop(tmp_path, parse(model, table=normal(4, 32), scale=normal(32)))).build()
    result = shop.runner().run({"x": normal(9, 32), "skip": normal(1, 32)})
    assert (result.fallback, result.outputs["head"].shape) == ("guard", (4, 32))

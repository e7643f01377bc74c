"""Requests that reach past an embedding or a position table."""

import re
import subprocess
import sys

import numpy as np
import pytest

from fuseline_planner.bounds.checking import PastTheTable, check_tables
from fuseline_planner.bounds.find import find_bounds
from fuseline_planner.contract.bounds import Bounds
from fuseline_planner.contract.errors import InvalidInput
from fuseline_planner.graph.capture import capture
from fuseline_planner.loading.load import load_model
from fuseline_service.worker.runner import Runner
from tests.planner.building import FIXTURES, Workshop, normal, parse, save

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
    check_tables(Bounds.read(exported.output), inputs, failed=True)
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
    bounds = Bounds.read(placed(tmp_path, "ranged").output)
    check_tables(bounds, {"ids": np.full((1, 12), 19)}, failed=False)
    for ids, said in [(np.full((1, 12), 20), "holds 20"), (np.full((1, 13), 19), "too long")]:
        with pytest.raises(PastTheTable, match=said):
            check_tables(bounds, {"ids": ids}, failed=False)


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


def bounds_of(folder, text, opset=18, **weights):
    return find_bounds(capture(load_model(save(folder, parse(text, opset, **weights)))))


@pytest.mark.parametrize(
    ("nodes", "table"),
    [
        ("wide = Cast<to = 1>(table)  y = Gather(wide, ids)", np.float16),
        ("narrow = Gather(table, ids)  y = Cast<to = 1>(narrow)", np.float16),
        ("wide = DequantizeLinear(table, scale)  y = Gather(wide, ids)", np.int8),
        ("short = Cast<to = 6>(ids)  y = Gather(table, short)", np.float32),
        ("flat = Flatten<axis = 0>(ids)  y = Gather(table, flat)", np.float32),
        ("turned = Transpose(table)  y = Gather<axis = 1>(turned, ids)", np.float32),
    ],
)
@pytest.mark.parametrize("opset", [10, 18])
def test_a_table_counts_however_it_is_stored_and_indexed(tmp_path, nodes, table, opset):
    text = f"(int64[n, k] ids) => (float[] y) {{ {nodes} }}"
    weights = {"table": normal(8, 4).astype(table), "scale": np.float32(0.5)}
    bounds = bounds_of(tmp_path, text, opset, **weights)
    check_tables(bounds, {"ids": np.int64([[0, 7], [-8, 3]])}, failed=True)
    with pytest.raises(PastTheTable, match=r"'ids' holds 8 at \[1, 0\].* 8 rows"):
        check_tables(bounds, {"ids": np.int64([[0, 7], [8, 3]])}, failed=False)


def test_each_column_of_an_input_is_held_to_its_own_table(tmp_path):
    text = """(int64[n, 2] ids) => (float[] y) <int64 zero = {0}, int64 one = {1}> {
        user = Gather<axis = 1>(ids, zero)  item = Gather<axis = 1>(ids, one)
        a = Gather(users, user)  b = Gather(items, item)  y = Mul(a, b)
    }"""
    bounds = bounds_of(tmp_path, text, users=normal(4, 2), items=normal(9, 2))
    check_tables(bounds, {"ids": np.int64([[3, 8], [0, 5]])}, failed=True)
    with pytest.raises(PastTheTable, match=r"holds 5 at \[2, 0\].* 4 rows") as refusal:
        check_tables(bounds, {"ids": np.int64([[3, 5], [0, 5], [5, 0]])}, failed=True)
    assert refusal.value.rows == [2]


def test_each_branch_of_a_flag_has_its_own_tables(tmp_path):
    text = "(int64[n] ids) => (float[] y) { y = Gather(table, ids) }"
    small, large = (bounds_of(tmp_path, text, table=normal(rows, 4)) for rows in (4, 8))
    Bounds.either("cached", if_true=small, if_false=large).write(tmp_path)
    bounds, ids = Bounds.read(tmp_path), np.int64([5])
    check_tables(bounds, {"ids": ids, "cached": np.array([False])}, failed=True)
    with pytest.raises(PastTheTable, match="4 rows"):
        check_tables(bounds, {"ids": ids, "cached": np.array([True])}, failed=True)


def test_a_worker_refuses_an_index_without_importing_onnx(tmp_path):
    script = f"""
import sys, pathlib, numpy
from fuseline_service.worker.runner import Runner
try:
    built = pathlib.Path({str(placed(tmp_path, "counted").output)!r})
    Runner(built, None, threads=1).run({{"ids": numpy.int64([[20]])}})
except Exception as error:
    print(type(error).__name__, sorted({{"onnx", "onnx_ir"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "PastTheTable []\n"

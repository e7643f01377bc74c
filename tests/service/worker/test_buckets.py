"""Padding to the shapes that CUDA graphs are captured for."""

# ruff: noqa: F811  # tests take the imported fixture by its name

import numpy as np
import pytest

from fuseline_kernels.targets import select
from fuseline_planner.bounds.checking import PastTheTable
from fuseline_planner.contract.bounds import Bounds
from fuseline_planner.runtime.cuda_graphs import bucket
from fuseline_service.worker.buckets import Buckets
from tests.kernels.cuda.fixtures import card  # noqa: F401
from tests.planner.building import FIXTURES, Workshop, normal, parse

NAMES = ("input_ids", "attention_mask")


def text(rows, length):
    ids = np.random.default_rng([rows, length]).integers(1, 64, (rows, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


@pytest.fixture(scope="module", params=["minilm.dynamo", "gpt2.script"])
def shop(request, tmp_path_factory):
    """Their position tables have 160 rows."""
    shop = Workshop(tmp_path_factory.mktemp("buckets"), FIXTURES / f"{request.param}.onnx")
    shop.buckets = Buckets(NAMES, shop.build().plan.padding, Bounds.read(shop.output))
    return shop


def test_a_bucket_is_less_than_half_as_large_again():
    assert sorted({bucket(size) for size in range(1, 33)}) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
    assert all(size <= bucket(size) < 1.5 * size for size in range(1, 3000))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "grown"), [((1, 3), (1, 16)), ((5, 17), (6, 24)), ((5, 150), (6, 150))]
)
def test_padding_changes_no_answer_and_stays_within_the_position_table(shop, shape, grown):
    padded = shop.buckets.pad(inputs := text(*shape))
    assert {array.shape for array in padded.inputs.values()} == {grown}
    outputs = shop.buckets.cut(padded, shop.expected(padded.inputs))
    for name, expected in shop.expected(inputs).items():
        np.testing.assert_allclose(outputs[name], expected, atol=1e-4, strict=True)


@pytest.mark.slow
def test_what_padding_could_change_or_would_not_pay_for_runs_as_it_is(shop):
    left_padded, unknown_word = text(2, 5), text(5, 5)
    left_padded["attention_mask"][0, 0] = 0
    unknown_word["input_ids"][4, 4] = 64
    unequal = [text(5, 5) | {"attention_mask": np.ones(s, int)} for s in ((1, 5), (5, 6))]
    for inputs in (left_padded, unknown_word, *unequal, text(2, 16), text(0, 5), text(31, 100)):
        assert shop.buckets.pad(inputs) is None


@pytest.mark.slow
def test_a_bucket_shares_one_graph_whose_bits_are_those_of_the_first_run(tmp_path, card):
    nodes = "rows = Gather(table, ids)  y = LayerNormalization(rows, scale)"
    text = f"(int64[n] ids) => (float[n, 32] y) {{ {nodes} }}"
    shop = Workshop(tmp_path, parse(text, table=normal(10, 32), scale=normal(32)))
    card.multiprocessors = 2
    shop.build(backend=select("cuda"))
    runner, inputs = shop.runner(), {"ids": np.arange(9)}
    assert len({runner.run(inputs).outputs["y"].tobytes() for _ in range(4)}) == 1
    assert runner.graph_events == ["captured", "replayed"]

    card.activity()
    y = runner.run(inputs := {"ids": np.arange(11) % 7}).outputs["y"]
    np.testing.assert_allclose(y, shop.expected(inputs)["y"], atol=1e-4, strict=True)
    with pytest.raises(PastTheTable, match=r"holds 10 at \[10\]") as refusal:
        runner.run({"ids": np.arange(11)})
    done = card.activity()
    assert (len(done.graphs), done.launches, refusal.value.rows) == (1, [], [10])

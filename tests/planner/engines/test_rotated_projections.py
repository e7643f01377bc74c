"""On CUDA, a projection applies the rotary embedding that follows it."""

import pytest

from benchmarks.conformance.exports import FIXTURES
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.rotary import Rotary
from tests.kernels.cuda.fixtures import card  # noqa: F401
from tests.planner.engines.test_attention import HEADS, SIZE, attend, rotated, scores
from tests.planner.nets import Net
from tests.planner.unverified import Unverified, checked
from tests.suites import sampled

pytestmark = pytest.mark.usefixtures("card")
STYLES = ["half-split", "interleaved", "by halves", "by pairs", "partial"]


def projected(net, heads=HEADS):
    x = net.input("x", "batch", "seq", 16)
    products = (x @ net.weight(16, heads * SIZE) + net.weight(heads * SIZE) for _ in "qkv")
    return [each.reshape(0, 0, heads, SIZE).transpose(0, 2, 1, 3) for each in products]


def tables(net, *shape):
    return [net.input(name, *shape, "seq", SIZE) for name in ("cos", "sin")]


def rotations(plan):
    """How many are in a product's epilogue, and how many have a kernel of their own."""
    problems = [call.problem for part in plan.applied for call in part.calls]
    fused = sum(len(each.rotations) for each in problems if isinstance(each, Linear))
    return fused, sum(isinstance(each, Rotary) for each in problems)


def on_cuda(net, *outputs):
    plan = Unverified(net.model(*outputs), target="cuda", precision="fp32")
    plan.agrees()
    return plan


@pytest.mark.parametrize("style", sampled(STYLES, fast=["half-split"]))
def test_queries_and_keys_are_turned_by_their_projection(style):
    net = Net()
    (q, k, v), turns = projected(net), tables(net)
    q, k = (rotated(net, x, style, *turns) for x in (q, k))
    assert rotations(on_cuda(net, attend(net, scores(q, k), v), k)) == (2, 0)


def test_a_cpu_plan_keeps_its_rotary_kernel():
    net = Net()
    (q, k, v), turns = projected(net), tables(net)
    q, k = (rotated(net, x, "half-split", *turns) for x in (q, k))
    assert rotations(checked(net, attend(net, scores(q, k), v))) == (0, 2)


@pytest.mark.parametrize("heads", [1, HEADS])
def test_a_lone_projection_turns_its_result_by_tables_for_each_row_of_the_batch(heads):
    net = Net()
    q = projected(net, heads)[0]
    assert rotations(on_cuda(net, rotated(net, q, "half-split", *tables(net, "batch", 1)))) == (
        1,
        0,
    )


@pytest.mark.slow
def test_a_result_that_is_also_needed_unturned_is_turned_apart():
    net = Net()
    (q, k, _), turns = projected(net), tables(net)
    assert rotations(on_cuda(net, *(rotated(net, x, "half-split", *turns) for x in (q, k)), k)) == (
        1,
        1,
    )


@pytest.mark.slow
def test_heads_with_tables_of_their_own_are_turned_apart():
    net = Net()
    q = projected(net)[0]
    assert rotations(on_cuda(net, rotated(net, q, "half-split", *tables(net, HEADS)))) == (0, 1)


@pytest.mark.slow
def test_tables_that_the_same_product_computes_are_applied_apart():
    net = Net()
    q, k, v = projected(net, 1)
    assert rotations(on_cuda(net, rotated(net, q, "half-split", net.Cos(k), net.Sin(v)))) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "padding"),
    [
        ("smollm.dynamo", "keep"),
        ("smollm.dynamo", "skip"),
        ("smollm.script", "keep"),
        ("smollm_cache.dynamo", "keep"),
        ("published/smollm.optimum", "keep"),
    ],
)
def test_smollm_has_no_rotary_launch(name, padding):
    plan = Unverified(FIXTURES / f"{name}.onnx", target="cuda", precision="fp32", padding=padding)
    assert rotations(plan) == (2 * plan.engines["attention"], 0)
    if padding == "skip":
        products = [part for part in plan.applied if part.engine == "qkv_projection"]
        assert all(map(plan.independence.packing.packs, products))
    plan.agrees()

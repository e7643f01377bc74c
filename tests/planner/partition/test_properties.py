"""Seeded properties: spelling changes nothing, and no graph is fused wrongly."""

import numpy as np
import onnx
import pytest

from tests.planner.building import FIXTURES
from tests.planner.nets import LOWEST, Net
from tests.planner.partition.rewrites import respelled
from tests.planner.unverified import Unverified
from tests.suites import sampled

WIDTH = 8
EXPORTS = sorted(FIXTURES.glob("*.onnx"))
QUICK = [FIXTURES / f"{name}.dynamo.onnx" for name in ("minilm", "mixtral", "smollm_cache", "vit")]


def seeds(fast, total):
    return [pytest.param(n, marks=[pytest.mark.slow] * (n >= fast)) for n in range(total)]


def random_net(seed):
    """Layers and loose operators wired at random, so that intermediates leak everywhere."""
    net = Net(seed=seed)
    rng, values = net.rng, [net.input(name, "batch", "seq", WIDTH) for name in "xy"]
    seen = net.input("mask", "batch", 1, "seq", dtype=bool)

    def pick():
        return values[-1 - min(int(rng.exponential(2)), len(values) - 1)]

    def attention():
        logits = pick() @ pick().transpose(0, 2, 1) * 0.3
        return net.Softmax(net.Where(seen, logits, LOWEST)) @ pick()

    layers = [
        attention,
        lambda: net.linear(pick(), WIDTH, WIDTH, bias=rng.random() < 0.5),
        lambda: net.linear(pick(), WIDTH, WIDTH),
        lambda: net.layer_norm(pick(), WIDTH),
        lambda: net.rms_norm(pick(), WIDTH),
        lambda: net.gelu(pick()),
        lambda: net.silu(pick()),
        lambda: net.Tanh(pick() * pick()),
        lambda: pick() + pick(),
        lambda: pick() * net.weight(WIDTH),
        lambda: pick() + pick().mean(1),
        lambda: pick().cut(2, -1, -(2**63), -1),
        lambda: net.Concat(-pick().cut(2, 4), pick().cut(2, 0, 4), axis=2),
    ]
    for _ in range(14):
        values.append(layers[rng.integers(len(layers))]())
    model = net.model(values[-1])
    leaks = {net.nodes[index].output[0] for index in rng.integers(len(net.nodes), size=3)}
    for name in sorted(leaks - {values[-1].name}):
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, 1, None))
    return model


def assert_is_a_partition(plan):
    nodes = [node for part in plan.partitions for node in part.nodes]
    assert len(nodes) == len(set(nodes))
    assert {node for operation in plan.graph.operations for node in operation.nodes} <= set(nodes)
    place = {node: part.id for part in plan.partitions for node in part.nodes}
    for part in plan.partitions:
        producers = (plan.graph.values[value].root.producer for value in part.inputs)
        assert all(place[made.nodes[-1]] < part.id for made in producers if made)


@pytest.mark.parametrize("seed", seeds(25, 300))
def test_a_random_graph_keeps_its_results_and_its_counts(seed):
    model = random_net(seed)
    plain = Unverified(model).agrees(tolerance=1e-4)
    other = Unverified(respelled(model, np.random.default_rng(seed))).agrees(tolerance=1e-4)
    assert other.engines == plain.engines
    assert_is_a_partition(plain)
    assert_is_a_partition(other)


@pytest.mark.parametrize("seed", seeds(1, 4))
@pytest.mark.parametrize("path", sampled(EXPORTS, fast=QUICK), ids=lambda path: path.stem)
def test_a_respelled_export_keeps_its_results_and_its_counts(path, seed):
    plain = Unverified(path)
    other = Unverified(respelled(onnx.load(path), np.random.default_rng(seed)), like=plain)
    assert other.agrees(seq=64 if "eager" in path.name else 9, total=14).engines == plain.engines
    assert_is_a_partition(other)

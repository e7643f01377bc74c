"""The graph alone must tell whether rows are independent: the probe is only a net."""

import re

import numpy as np
import onnx
import pytest

from fuseline_planner.contract.batching import Batching
from fuseline_planner.independence import analysis
from tests.planner.building import FIXTURES, Workshop, layers
from tests.planner.nets import END, Net
from tests.planner.unverified import Unverified


def planned(body, shape=("batch", 4, 6)):
    net = Net()
    return Unverified(net.model(body(net, net.input("x", *shape))))


def rows_stand_alone(plan, **sizes):
    feeds = plan.feeds(batch=3, **sizes)
    whole = plan.source.run(feeds)
    alone = [plan.source.run({name: x[[row]] for name, x in feeds.items()}) for row in range(3)]
    return all(
        np.shape(out)[:1] == (3,)
        and all(one[name].shape == out[:1].shape for one in alone)
        and np.allclose(np.concatenate([one[name] for one in alone]), out, 1e-4, 1e-5, True)
        for name, out in whole.items()
    )


def recurrent(net, x):
    weights = net.weight(1, 15, 6), net.weight(1, 15, 5)
    return net.GRU(x.transpose(1, 0, 2), *weights, hidden_size=5).transpose(2, 0, 1, 3)


def classifier(net, x):
    scaled = net.Scaler(x.reshape(-1, 24), offset=[1.0], scale=[2.0], domain="ai.onnx.ml")
    terms = {"coefficients": net.rng.normal(size=72).tolist(), "intercepts": [0.0] * 3}
    _, scores = net.LinearClassifier(
        scaled, **terms, classlabels_ints=[0, 1, 2], domain="ai.onnx.ml", outputs=2
    )
    return net.Normalizer(scores, norm="L1", domain="ai.onnx.ml")


def reshaped_through(dtype, target):
    """`target` makes the new shape from a list of the old extents, each cast to that type."""

    def body(net, x):
        shape = net.Shape(x).cast(dtype)
        parts = target(net, [shape.cut(0, n, n + 1) for n in range(3)])
        parts = [np.array([part], dtype) if isinstance(part, int) else part for part in parts]
        return net.Relu(net.Reshape(x, net.Concat(*parts, axis=0).cast("i8")))

    return body


INDEPENDENT = {
    "a slice to a billion": lambda net, x: net.Relu(x.cut(0, 0, 10**9)),
    "a shape through int32": reshaped_through("i4", lambda net, n: [n[0], n[1] * n[2]]),
    "a shape through floats": reshaped_through("f", lambda net, n: [n[0] * 2.0 / 2.0, -1]),
    "merged and split": lambda net, x: (x.reshape(-1, 6) @ net.weight(6, 3)).reshape(-1, 12),
    "batch in the middle": lambda net, x: net.Softmax(x.transpose(1, 0, 2), axis=0).transpose(
        1, 0, 2
    ),
    "a prepended token": lambda net, x: net.Concat(
        net.Expand(net.weight(1, 1, 6), net.Concat(x.extent(0), [1, 1], axis=0)), x, axis=1
    ),
    "pooling": lambda net, x: net.MaxPool(x, kernel_shape=[2]).mean(1),
    "a choice in each row": lambda net, x: net.GatherElements(x, net.ArgMax(x, axis=2), axis=2),
    "a running sum": lambda net, x: net.CumSum(x, 1),
    "static quantisation": lambda net, x: net.QuantizeLinear(x, 0.1),
    "a recurrent layer": recurrent,
    "a classifier": classifier,
}
DEPENDENT = {
    "only some batch sizes": lambda net, x: net.Relu(x.cut(0, 0, 1000)) + x,
    "takes only some of the batch": lambda net, x: net.Relu(x.cut(0, 1, 10**9)),
    "output .* not the batch": reshaped_through("f", lambda net, n: [n[0] * 2.0, -1]),
    "the output .* not the batch": reshaped_through("i4", lambda net, n: [n[1], n[0], n[2]]),
    "Resize .* not known": lambda net, x: net.Resize(
        x, None, None, net.Shape(x) * [2, 1, 1]
    ).reshape(-1, 48),
    "quantises by the range": lambda net, x: net.DynamicQuantizeLinear(x, outputs=3)[0],
    "ReduceMean .* across the batch": lambda net, x: x - x.mean(0),
    "Softmax .* across the batch": lambda net, x: net.Softmax(x, axis=0),
    "CumSum .* across the batch": lambda net, x: net.CumSum(x, 0),
    "MatMul .* across": lambda net, x: x.reshape(-1, 24) @ x.reshape(-1, 24).transpose(1, 0),
    "NonZero .* lists positions": lambda net, x: net.NonZero(x),
    "first axis of the output": lambda net, x: net.Relu(x).transpose(1, 0, 2),
    "first axis of the output .* not the batch": lambda net, x: net.Relu(x).reshape(-1, 6),
    "in another order": lambda net, x: x + x.cut(0, -1, -(2**62), -1),
    "only some": lambda net, x: x + x.cut(0, 0, 1),
    "Div .* number or order": lambda net, x: x / x.extent(0).cast(np.float32),
    "number or order": lambda net, x: x + net.positions(x.extent(0)).cast("f").reshape(-1, 1, 1),
    "Det .* not known to keep the batch's rows apart": lambda net, x: net.Det(x.cut(2, 0, 4)),
    "MaxPool .* across": lambda net, x: net.MaxPool(x, kernel_shape=[2], outputs=2)[1],
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_rows_that_never_meet_may_be_batched(name):
    plan = planned(INDEPENDENT[name])
    assert plan.independence.batching.enabled, plan.independence.batching.reason
    assert rows_stand_alone(plan)


@pytest.mark.parametrize("reason", DEPENDENT)
def test_batching_is_off_with_the_reason(reason):
    batching = planned(DEPENDENT[reason]).independence.batching
    assert not batching.enabled
    assert re.search(reason, batching.reason), batching.reason


def halved(net, x):
    return net.Conv(x, net.weight(3, 3, 3, 3), strides=[2, 2], pads=[1] * 4)


def unpadded(net, x):
    return net.Conv(x, net.weight(3, 3, 3, 3))


def doubled(net, x):
    return net.Resize(x, None, [1.0, 1.0, 2.0, 2.0])


def resized_through_floats(net, x):
    sides = net.Floor(net.Shape(x).cut(0, 2).cast("f") * 0.5).cast("i8")
    return net.Resize(x, None, None, net.Concat(net.Shape(x).cut(0, 0, 2), sides, axis=0))


def one_row_high(net, x):
    """As paddle2onnx writes it: the sizes agree only where the height has come down to 1."""
    pooled = net.AveragePool(x, kernel_shape=[8, 2], strides=[8, 2])
    width = net.Shape(pooled).cast("i4").cut(0, 3, END)
    parts = np.array([0, 1], "i4"), width, np.array([3], "i4")
    return net.Relu(net.Reshape(pooled, net.Concat(*parts, axis=0).cast("i8")))


def transposed_convolution(net, x):
    pooled = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    return net.ConvTranspose(pooled, net.weight(3, 3, 2, 2), strides=[2, 2])


IMAGES = {
    "a sum with a skip": lambda net, x: x + doubled(net, halved(net, x)),
    "a join with a skip": lambda net, x: halved(
        net, net.Concat(x, doubled(net, halved(net, x)), axis=1).cut(1, 1, 4)
    ),
    "pooled and spread": lambda net, x: x * transposed_convolution(net, x),
    "sizes through floats": lambda net, x: halved(net, x) + resized_through_floats(net, x),
    "one row high": one_row_high,
    "a convolution without padding": lambda net, x: net.Relu(unpadded(net, x)),
    "a pool without padding": lambda net, x: net.Relu(net.MaxPool(x, kernel_shape=[3, 3])),
    "lines without padding": lambda net, x: net.Softmax(unpadded(net, x)).transpose(0, 2, 3, 1),
    "cropped": lambda net, x: net.Relu(unpadded(net, x).cut(1, 1, 3)),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images_of_any_size_may_be_batched_unless_their_rows_meet(name):
    shape, sizes = ("batch", 3, "height", "width"), {"height": 8, "width": 12}
    plan = planned(IMAGES[name], shape).agrees(**sizes)
    assert plan.independence.batching.enabled, plan.independence.batching.reason
    assert rows_stand_alone(plan, **sizes)
    for mixed in (lambda x: x.mean(0), lambda x: x.cut(0, -1, -END, -1)):
        plan = planned(lambda net, x, f=mixed: (y := IMAGES[name](net, x)) + f(y), shape)
        assert not plan.independence.batching.enabled


def test_a_skip_from_the_mean_of_the_batch_is_refused():
    plan = planned(lambda net, x: x + doubled(net, halved(net, x).mean(0)), ("n", 3, "h", "w"))
    assert "mixes values across the batch's rows" in plan.independence.batching.reason


def zipped(body, outputs="seq(map(int64, float)) maps", label="int64"):
    """A classifier as skl2onnx writes it, with `body` after its scores."""
    labels = 'strings = ["a", "b"]' if label == "string" else "ints = [3, 4]"
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 3]>
        g (float[batch, 2] x) => ({label}[batch] label, {outputs}) {{
            best, scores = ai.onnx.ml.LinearClassifier<classlabels_{labels},
                coefficients = [1.0, -2.0, 0.5, 3.0], intercepts = [0.0, 0.1]>(x)
            label = Identity(best)
            {body}
        }}""")


ZIP = "maps = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(shares)"


@pytest.mark.parametrize("label", ["int64", "string"])
def test_a_list_with_a_map_for_each_row_may_be_batched(tmp_path, label):
    model = zipped(f"shares = Softmax<axis = 1>(scores) {ZIP}", label=label)
    batching = Workshop(tmp_path, model).build().plan.batching
    assert batching.enabled and batching.reason.endswith("a test run confirms it"), batching.reason


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: zipped(f"shares = Softmax<axis = 0>(scores) {ZIP}"), "Softmax .* across"),
        (lambda: zipped(f"shares = Transpose(scores) {ZIP}"), "ZipMap .* across"),
        (lambda: zipped("all = SequenceConstruct(scores)", "seq(float[n, 2]) all"), "not known"),
    ],
)
def test_other_lists_may_not(model, reason):
    batching = Unverified(model()).independence.batching
    assert not batching.enabled and re.search(reason, batching.reason), batching.reason


def test_the_probe_compares_maps_too(tmp_path, monkeypatch):
    monkeypatch.setattr(analysis, "independent_rows", lambda graph: None)
    monkeypatch.setattr(analysis, "_padding", lambda *_: (None, None))
    plan = Workshop(tmp_path, zipped(f"shares = Softmax<axis = 0>(scores) {ZIP}")).build().plan
    assert not plan.batching.enabled and "in a test run 'maps' changed" in plan.batching.reason


def test_a_fixed_batch_size_is_the_reason():
    batching = planned(lambda net, x: net.Relu(x), (8, 4)).independence.batching
    assert batching == Batching(enabled=False, reason="the input 'x' has a fixed batch size of 8")


@pytest.mark.parametrize("name", ["minilm", "mixtral", "resnet50", "smollm_cache", "swin", "t5"])
@pytest.mark.parametrize("exporter", ["dynamo", "script"])
def test_real_exports_may_be_batched(name, exporter):
    batching = Unverified(FIXTURES / f"{name}.{exporter}.onnx").independence.batching
    assert batching.enabled, batching.reason


def wander(rng, net, x):
    """Moves the batch about at random, works along some axes, and ends with it perhaps in front."""
    extents = ["batch", 4, 6]

    def reshaped(value):
        return value.reshape(*(-1 if n == "batch" else n for n in extents))

    for _ in range(rng.integers(2, 7)):
        axis, order = int(rng.integers(3)), rng.permutation(3).tolist()
        match rng.integers(7):
            case 0 | 1:
                x, extents = x.transpose(*order), [extents[n] for n in order]
            case 2:
                extents = [extents[n] for n in order]
                x = reshaped(x)
            case 3:
                x = net.Softmax(x, axis=axis) if rng.random() < 0.5 else x - x.mean(axis)
            case 4:
                x = net.Tanh(x) + x.cut(axis, -1, -(2**62), -1)
            case 5:
                x = reshaped(x.reshape(-1, 2) @ net.weight(2, 2))
            case 6:
                x = net.Concat(x.cut(axis, 1), x.cut(axis, 0, 1) * 2.0, axis=axis)
    first = extents.index("batch")
    return net.Relu(x.transpose(first, *(n for n in range(3) if n != first)))


def test_what_is_shown_of_random_graphs_is_so():
    enabled = 0
    for seed in range(150):
        plan = planned(lambda net, x, seed=seed: wander(np.random.default_rng(seed), net, x))
        enabled += plan.independence.batching.enabled
        assert not plan.independence.batching.enabled or rows_stand_alone(plan), seed
    assert enabled > 30


def test_the_probe_confirms_it_and_the_option_turns_it_off(tmp_path):
    workshop = Workshop(tmp_path, layers())
    batching = workshop.build().plan.batching
    assert batching.enabled and batching.reason.endswith("a test run confirms it")
    assert not workshop.build(batching="off").plan.batching.enabled


def test_the_probe_catches_a_wrong_proof(tmp_path, monkeypatch):
    monkeypatch.setattr(analysis, "independent_rows", lambda graph: None)
    monkeypatch.setattr(analysis, "_padding", lambda *_: (None, None))
    net = Net()
    plan = (
        Workshop(tmp_path, net.model(net.Softmax(net.input("x", "batch", 4), axis=0))).build().plan
    )
    assert not plan.batching.enabled and "in a test run" in plan.batching.reason

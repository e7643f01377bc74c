"""`precision: int8`, on float files and on quantised ones."""

import numpy as np
import onnx
import pytest

from fuseline_planner.contract.engines import ENGINE_NAMES
from tests.planner.building import FIXTURES, MemoryCache, Workshop, normal, outcomes, parse
from tests.planner.nets import Net
from tests.planner.quantising import grid, stored
from tests.service.harness import tokens

ENCODER_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
WIDTH = 128


def published(folder, name):
    return Workshop(folder, FIXTURES / f"published/{name}.onnx")


def types(plan):
    return [part.precision for part in plan.partitions if part.precision]


def distance(found, right):
    return np.linalg.norm(found.astype(float) - right) / np.linalg.norm(right)


def stack(offsets):
    """Each layer cancels what all its inputs share. An offset there makes its rounding coarse."""
    net = Net()
    x = net.input("x", "batch", "seq", WIDTH)
    for seed, offset in enumerate([*offsets[1:], 0]):
        weight = normal(WIDTH, WIDTH, seed=seed) / np.float32(WIDTH**0.5)
        x = x @ net.constant(weight - weight.mean(0)) + np.full(WIDTH, offset, np.float32)
    return net.model(x)


def tied_decoder(copied=False, dtype=np.float32):
    net, table = Net(), normal(1024, 256).astype(dtype)
    embeddings = net.constant(table, "embeddings")
    x = net.Gather(embeddings, net.input("input_ids", "batch", "seq", dtype=np.int64))
    for seed, (depth, width) in enumerate([(256, 1024), (1024, 256)] * 2):
        x = net.Relu(x @ net.constant((normal(depth, width, seed=seed) / 16).astype(dtype)))
    return net.model(x @ (net.constant(table.T) if copied else embeddings.transpose(1, 0)))


@pytest.mark.parametrize(
    "form",
    [
        "optimum",
        pytest.param("int8", marks=pytest.mark.slow),
        *(pytest.param(form, marks=pytest.mark.slow) for form in ("O2_int8", "static", "q4")),
        *(pytest.param(form, marks=pytest.mark.exhaustive) for form in ("O2", "fp16")),
    ],
)
def test_each_form_of_an_encoder_is_in_int8_and_keeps_its_rows_apart(tmp_path, form):
    shop = published(tmp_path, f"minilm.{form}")
    plan = shop.build(precision="int8").plan
    assert set(types(plan)) == {"int8"}
    assert (plan.counts.fallback, plan.verification.scope) == (0, "model")
    assert 0 < plan.verification.relative_error < plan.verification.tolerance == 8e-2
    assert plan.batching.enabled
    assert plan.padding.extensible

    feeds, runner = tokens([9, 4, 7], ENCODER_INPUTS), shop.runner()
    together = runner.run(feeds).outputs["last_hidden_state"]
    for row, answer in enumerate(together):
        alone = runner.run({name: x[[row]] for name, x in feeds.items()})
        np.testing.assert_array_equal(alone.outputs["last_hidden_state"][0], answer)
    if form != "q4":  # whose weights are far from the floats'
        floats = published(tmp_path, "minilm.optimum").expected(feeds)["last_hidden_state"]
        assert distance(together, floats) < 8e-2


@pytest.mark.parametrize("form", ["optimum", pytest.param("int8", marks=pytest.mark.exhaustive)])
def test_padding_is_skipped(tmp_path, form):
    shop = published(tmp_path, f"minilm.{form}")
    plan = shop.build(precision="int8", padding="skip").plan
    assert (plan.padding.skipped, set(types(plan)), plan.counts.fallback) == (True, {"int8"}, 0)
    feeds, runner = tokens([9, 4], ENCODER_INPUTS), shop.runner()
    padded = runner.run(feeds).outputs["last_hidden_state"][1]
    alone = runner.run({name: x[1:, :4] for name, x in feeds.items()}).outputs["last_hidden_state"]
    np.testing.assert_array_equal(padded[:4], alone[0])
    assert not padded[4:].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "smollm.optimum",
        "smollm.genai",
        pytest.param("smollm.int8", marks=pytest.mark.exhaustive),
        pytest.param("whisper_decoder.optimum", marks=pytest.mark.exhaustive),
    ],
)
def test_decoders_are_in_int8(tmp_path, name):
    plan = published(tmp_path, name).build(precision="int8").plan
    assert set(types(plan)) == {"int8"}
    assert (plan.counts.fallback, plan.verification.scope) == (0, "model")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["int8", pytest.param("static", marks=pytest.mark.exhaustive)])
def test_the_source_of_a_quantised_file_has_its_weights_and_rounds_no_activations(tmp_path, form):
    shop = published(tmp_path, f"minilm.{form}")
    plan = shop.build(precision="int8").plan
    assert "activations in floating point" in plan.verification.note
    operators = {node.op_type for node in onnx.load(shop.output / "source.onnx").graph.node}
    assert not operators & {"DynamicQuantizeLinear", "QuantizeLinear", "MatMulInteger"}

    feeds, source = tokens([9, 4], ENCODER_INPUTS), shop.runner(our_kernels=False)
    together = source.run(feeds).outputs["last_hidden_state"]
    alone = source.run({name: x[:1] for name, x in feeds.items()}).outputs["last_hidden_state"]
    assert distance(alone[0], together[0]) < 1e-5
    floats = published(tmp_path, "minilm.optimum").expected(feeds)["last_hidden_state"]
    assert distance(together, floats) < distance(shop.expected(feeds)["last_hidden_state"], floats)


@pytest.mark.slow
def test_a_quantised_file_with_no_kernel_applied_still_keeps_its_rows_apart(tmp_path):
    shop = published(tmp_path, "minilm.int8")
    plan = shop.build(precision="int8", disabled_engines=ENGINE_NAMES).plan
    assert (plan.counts.applied, plan.batching.enabled) == (0, True)
    built = onnx.load(shop.output / "model.onnx")
    assert "DynamicQuantizeLinear" not in {node.op_type for node in built.graph.node}


@pytest.mark.slow
def test_the_rounding_inside_both_branches_of_an_if_is_replaced(tmp_path):
    def body(weight):
        return f"""{weight}_branch () => (float[n, 128] {weight}_y) {{
            {weight}_q, {weight}_s, {weight}_z = DynamicQuantizeLinear(x)
            {weight}_i = MatMulInteger({weight}_q, {weight}, {weight}_z)
            {weight}_f = Cast<to = 1>({weight}_i)
            {weight}_m = Mul({weight}_s, scale)
            {weight}_y = Mul({weight}_f, {weight}_m)
        }}"""

    a, b = np.random.default_rng(0).integers(-127, 128, (2, WIDTH, WIDTH), np.int8)
    ports = "(bool flag, float[n, 128] x) => (float[n, 128] y)"
    text = f"{ports} {{ y = If(flag) <then_branch = {body('a')}, else_branch = {body('b')}> }}"
    shop = Workshop(tmp_path, parse(text, a=a, b=b, scale=np.float32(0.01)))
    plan = shop.build(precision="int8").plan
    assert (types(plan), plan.counts.fallback) == (["int8"] * 2, 0)
    x = normal(2, WIDTH) * np.float32([[1], [1000]])  # one scale for both would lose the first row
    for runner, allowed in ((shop.runner(), 8e-2), (shop.runner(our_kernels=False), 1e-5)):
        for flag, weight in ((True, a), (False, b)):
            y = runner.run({"flag": np.array(flag), "x": x}).outputs["y"]
            assert distance(y[0], x[0] @ weight * 0.01) < allowed


@pytest.mark.slow
def test_the_layer_that_loses_most_moves_and_the_cache_does_not_pass_that_on(tmp_path):
    cache, feeds = MemoryCache(), {"x": normal(2, 9, WIDTH)}
    mild = Workshop(tmp_path / "mild", stack([0] * 6))
    coarse = Workshop(tmp_path / "coarse", stack([0, 0, 0, 40, 0, 0]))
    for shop, moved in ((coarse, 3), (mild, None), (coarse, 3)):
        built = shop.build(precision="int8", cache=cache)
        assert types(built.plan) == ["fp32" if n == moved else "int8" for n in range(6)]
        assert set(outcomes(built.plan)) == {"applied"}
        assert 0 < shop.error(feeds) < 8e-2
    assert built.plan_cached
    assert "among those that add the most error" in built.plan.partitions[3].note


def test_the_samples_decide_which_layers_move(tmp_path):
    shop, sample = Workshop(tmp_path, stack([0] * 3)), {"x": normal(2, 9, WIDTH) + 40}
    assert types(shop.build(precision="int8").plan) == ["int8"] * 3
    assert shop.error(sample) > 8e-2
    plan = shop.build(precision="int8", samples=[sample]).plan
    assert types(plan) == ["fp32", "int8", "int8"]
    assert shop.error(sample) == pytest.approx(plan.verification.relative_error, rel=1e-3)


@pytest.mark.slow
def test_a_tighter_tolerance_moves_more_layers(tmp_path):
    shop = Workshop(tmp_path, stack([0] * 6))
    whole = shop.build(precision="int8").plan.verification.relative_error
    plan = shop.build(precision="int8", tolerance=0.7 * whole).plan
    assert set(types(plan)) == {"int8", "fp32"}
    assert plan.verification.relative_error < 0.7 * whole


@pytest.mark.parametrize("copied", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_built_model_holds_no_float_copy_of_a_quantised_product(tmp_path, copied):
    shop = Workshop(tmp_path, tied_decoder(copied))
    plan = shop.build(precision="int8").plan
    assert types(plan) == ["int8"] * 5
    assert "the tied embedding table 'embeddings' is stored in 8 bits" in plan.verification.note
    float_bytes = 5 * 1024 * 256 * 4
    assert sum(path.stat().st_size for path in shop.output.iterdir()) < 0.35 * float_bytes
    assert shop.error({"input_ids": np.array([[0, 5, 1023, -1]])}) < 8e-2


@pytest.mark.slow
def test_a_tied_table_in_half_precision_is_rounded_too(tmp_path):
    shop = Workshop(tmp_path, tied_decoder(dtype=np.float16))
    plan = shop.build(precision="int8").plan
    assert (types(plan), plan.counts.fallback) == (["int8"] * 5, 0)
    assert "stored in 8 bits" in plan.verification.note
    assert shop.error({"input_ids": np.array([[0, 5, 1023]])}) < 8e-2


@pytest.mark.slow
def test_a_tolerance_that_only_floats_meet_leaves_a_tied_table_in_floats_too(tmp_path):
    plan = Workshop(tmp_path, tied_decoder()).build(precision="int8", tolerance=1e-4).plan
    assert (types(plan), plan.counts.fallback) == (["fp32"] * 5, 0)
    assert plan.verification.relative_error < 1e-4
    assert plan.verification.note is None


def test_the_option_is_suggested_where_it_would_help(tmp_path):
    large = Workshop(tmp_path / "large", tied_decoder())
    assert "faster and smaller" in large.build().plan.suggestion
    assert large.build(precision="fp32").plan.suggestion is None
    assert Workshop(tmp_path / "small", stack([0] * 2)).build().plan.suggestion is None


@pytest.mark.slow
@pytest.mark.parametrize(("form", "words"), [("int8", "independent"), ("static", "in advance")])
def test_the_option_is_suggested_for_a_file_with_coarser_scales(tmp_path, form, words):
    plan = published(tmp_path, f"minilm.{form}").build().plan
    assert words in plan.suggestion
    assert set(types(plan)) == {"int8"}


def test_rows_that_come_as_integers_need_no_fallback(tmp_path):
    net = Net()
    x = net.input("x", "batch", WIDTH, dtype=np.uint8)
    rows = net.DequantizeLinear(x, *grid(0.004, dtype=np.uint8))
    shop = Workshop(tmp_path, net.model(rows @ net.DequantizeLinear(*stored(net, WIDTH, 32))))
    plan = shop.build(precision="int8").plan
    assert (set(outcomes(plan)), types(plan)) == ({"applied"}, ["int8"])
    assert shop.error({"x": net.rng.integers(0, 256, (5, WIDTH), np.uint8)}) < 8e-2


def test_a_rounding_is_taken_out_across_views_of_its_integers(tmp_path):
    net, narrow = Net(), grid(0.004, dtype=np.uint8)  # it clips at about a half
    integers = net.QuantizeLinear(net.input("x", "batch", 4, WIDTH // 4), *narrow)
    rows = net.DequantizeLinear(integers.transpose(0, 2, 1).reshape(0, WIDTH), *narrow)
    matrix = net.rng.integers(-64, 64, (WIDTH, 32), np.int8)
    shop = Workshop(tmp_path, net.model(rows @ net.DequantizeLinear(matrix, *grid(0.01, 0))))
    plan = shop.build(precision="int8").plan
    assert (set(outcomes(plan)), types(plan)) == ({"applied"}, ["int8"])
    x = normal(5, 4, WIDTH // 4)
    (y,) = shop.runner().run({"x": x}).outputs.values()
    assert distance(y, x.transpose(0, 2, 1).reshape(5, WIDTH) @ matrix * 0.01) < 8e-2

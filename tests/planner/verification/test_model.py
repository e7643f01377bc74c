import numpy as np
import pytest

from fuseline_planner.contract.errors import InvalidSample, UnsupportedModel
from tests.planner.building import LAYERS, Workshop, layers, normal, outcomes, parse
from tests.planner.faulty import Wrong

X = {"x": normal(2, 5, 32)}


def ending_in(tail, output="float[] y", inputs="", **weights):
    """`LAYERS`, with its result `z` going on through `tail`."""
    text = LAYERS.replace("y = MatMul(j, w3)", f"z = MatMul(j, w3) {tail}")
    text = text.replace("float[batch, seq, 8] y", output).replace("32] x", f"32] x{inputs}")
    return layers(text, **weights)


def test_a_right_model_is_verified_whole_and_the_plan_says_on_what(tmp_path):
    verification = Workshop(tmp_path, layers()).build().plan.verification
    assert (verification.scope, verification.tolerance) == ("model", 1e-4)
    assert 0 < verification.noise_floor < 1e-5
    assert verification.relative_error < 1e-5
    assert {"x": (3, 37, 32)} in verification.shapes


def test_a_fault_that_the_partitions_trials_miss_leaves_the_source_to_serve(tmp_path):
    second = normal(48, 48, seed=99)
    backend = Wrong(-1, lambda _, weights: np.array_equal(weights.get("weight0"), second))
    shop = Workshop(tmp_path, layers(w2=second))
    plan = shop.build(backend=backend).plan
    assert set(outcomes(plan)) == {"mismatch"}
    assert "in the whole model 'y'" in plan.partitions[0].fallback.message
    assert plan.verification.scope == "model"
    assert shop.error(X) < 1e-5


def test_where_onnx_runtimes_fusions_are_wrong_they_are_turned_off(tmp_path):
    # ONNX Runtime takes this for a LayerNorm, although the exponent is 4.
    tail = """mean = ReduceMean(z, last) centred = Sub(z, mean) power = Pow(centred, four)
        moment = ReduceMean(power, last) padded = Add(moment, tiny) root = Sqrt(padded)
        unit = Div(centred, root) scaled = Mul(unit, gain) y = Add(scaled, gain)"""
    constants = {"last": np.int64([-1]), "four": np.float32(4), "tiny": np.float32(1e-5)}
    shop = Workshop(tmp_path, ending_in(tail, gain=normal(8), **constants))
    plan = shop.build(disabled_engines=["elementwise"]).plan
    assert not plan.runtime.ort_fusions
    assert (plan.verification.scope, plan.counts.unexpected_fallback) == ("model", 0)
    assert "fusions are off" in plan.verification.note
    assert shop.error(X) < 1e-4


@pytest.mark.parametrize(
    ("tail", "output"),
    [
        ("y = Log(z)", "float[] y"),
        ("zero = Sub(z, z) y = Div(z, zero)", "float[] y"),
        ("y = ArgMax<axis = -1>(z)", "int64[] y"),
        ("y = SplitToSequence(z)", "seq(float[]) y"),
        (
            "flat = Flatten<axis = 2>(z) "
            "y = ai.onnx.ml.ZipMap<classlabels_int64s = [0,1,2,3,4,5,6,7]>(flat)",
            "seq(map(int64, float)) y",
        ),
    ],
    ids=["nan", "infinity", "integers", "sequence", "maps"],
)
def test_unusual_outputs_are_verified_like_any_other(tmp_path, tail, output):
    plan = Workshop(tmp_path, ending_in(tail, output)).build().plan
    assert (plan.verification.scope, plan.counts.unexpected_fallback) == ("model", 0)


@pytest.mark.parametrize(
    ("tail", "said"),
    [
        ("noise = RandomNormalLike(z) y = Add(z, noise)", "on chance"),
        ("phase = Mul(z, big) y = Sin(phase)", "with rounding"),
    ],
)
def test_a_source_that_disagrees_with_itself_alerts_nobody(tmp_path, tail, said):
    plan = Workshop(tmp_path, ending_in(tail, big=np.float32(1e6))).build().plan
    assert (plan.verification.scope, plan.counts.unexpected_fallback) == ("partitions", 0)
    assert plan.counts.applied >= 5
    assert plan.verification.noise_floor > 1e-2
    assert said in plan.verification.note
    assert plan.runtime.ort_fusions


def test_a_noisy_output_does_not_excuse_a_quiet_one(tmp_path):
    second = normal(48, 48, seed=99)
    backend = Wrong(-1, lambda _, weights: np.array_equal(weights.get("weight0"), second))
    model = ending_in("y = RandomNormalLike(z)", "float[] y, float[] z", w2=second)
    assert set(outcomes(Workshop(tmp_path, model).build(backend=backend).plan)) == {"mismatch"}


def test_a_near_tie_that_our_rounding_turns_alerts_nobody(tmp_path):
    # The threshold is the source's own result for the sample, which is the nearest of ties.
    z = Workshop(tmp_path / "plain", layers()).expected(X)["y"]
    model = ending_in("y = Greater(z, threshold)", "bool[] y", threshold=z.max() * (1 + 2e-6))
    backend = Wrong(1 + 5e-6, lambda problem, _: getattr(problem, "widths", ()) == (8,))
    plan = Workshop(tmp_path, model).build(backend=backend, samples=[X]).plan
    assert (plan.verification.scope, plan.counts.unexpected_fallback) == ("partitions", 0)
    assert "near tie" in plan.verification.note


def test_a_source_that_runs_on_no_generated_input_asks_for_a_sample(tmp_path):
    model = ending_in("y = Reshape(z, target)", inputs=", int64[7] target")
    shop = Workshop(tmp_path, model)
    plan = shop.build().plan
    assert (plan.verification.scope, plan.counts.applied) == ("partitions", 5)
    assert "send a sample" in plan.verification.note
    sample = {"x": X["x"].tolist(), "target": [1, 1, 1, 1, 1, 10, 8]}
    verification = shop.build(samples=[sample]).plan.verification
    assert (verification.scope, verification.shapes) == (
        "model",
        ({"x": (2, 5, 32), "target": (7,)},),
    )


def test_a_sample_that_breaks_an_assumption_is_left_to_the_source(tmp_path):
    model = ending_in("y = Add(z, offset)", inputs=", float[batch, seq, 8] offset")
    plan = Workshop(tmp_path, model).build(samples=[X | {"offset": normal(1, 1, 8)}]).plan
    assert (plan.verification.scope, plan.counts.unexpected_fallback) == ("model", 0)
    assert "1 of the samples break" in plan.verification.note


def test_a_sample_that_the_source_cannot_run_is_the_clients_error(tmp_path):
    with pytest.raises(InvalidSample, match=r"sample 2: .*Got: 31 Expected: 32"):
        Workshop(tmp_path, layers()).build(samples=[X, {"x": normal(1, 1, 31)}])


@pytest.mark.parametrize(
    ("node", "said"),
    [
        ("local.Mystery(x)", "Mystery"),
        ("MatMul(x)", "MatMul"),
        ("Transpose<perm = [0, 5]>(x)", "perm"),
        ("Concat<axis = 9>(x, x)", "axis"),
    ],
)
def test_a_model_that_onnx_runtime_refuses_is_the_clients_error(tmp_path, node, said):
    model = parse(f"(float[n, 2] x) => (float[] y) {{ y = {node} }}")
    with pytest.raises(UnsupportedModel, match=said) as refusal:
        Workshop(tmp_path, model).build()
    assert str(tmp_path) not in str(refusal.value)

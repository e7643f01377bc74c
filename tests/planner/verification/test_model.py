import numpy as np
import pytest

from fuseline_planner.contract.errors import InvalidSample, UnsupportedModel
from fuseline_planner.verification import activations
from fuseline_planner.verification.workbench import Workbench
from tests.planner.building import LAYERS, Workshop, layers, normal, outcomes, parse
from tests.planner.faulty import Wrong, WrongFor

X = {"x": normal(2, 5, 32)}
# The weight of the later middle layer. The check of each signature runs the earlier one alone.
LATER = normal(48, 48, seed=99) / 4
ONLY_THE_LATER = ["applied", "applied", "mismatch", "applied", "applied"]
QUANTISER = "q, step, zero = DynamicQuantizeLinear(z) y = DequantizeLinear(q, step, zero)"
NOISY_TAILS = {
    "quantiser": QUANTISER,
    "chance": "noise = RandomNormalLike(z) y = Add(z, noise)",
    "amplifier": "big = Constant<value_float = 1e6>() phase = Mul(z, big) y = Sin(phase)",
}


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


class WrongInTheWholeModel(WrongFor):
    """As a fault in lowering is: each partition is right when it runs alone."""

    def __init__(self, factor, monkeypatch):
        super().__init__(LATER, 1)
        write = Workbench.write

        def wrongly(*arguments):
            self.factor = factor
            write(*arguments)
            self.factor = 1

        monkeypatch.setattr(Workbench, "write", wrongly)


def test_a_kernel_that_is_wrong_in_a_later_layer_costs_that_layer_alone(tmp_path):
    shop = Workshop(tmp_path, layers(w2=LATER))
    plan = shop.build(backend=WrongFor(LATER, -1)).plan
    assert outcomes(plan) == ONLY_THE_LATER
    assert "a real run's activations" in plan.partitions[2].fallback.message
    assert (plan.verification.scope, plan.verification.note) == ("model", None)
    assert shop.error(X) < 1e-5


@pytest.mark.parametrize("factor", [1.01, -1, np.nan])
@pytest.mark.parametrize("noise", NOISY_TAILS)
def test_noise_does_not_hide_a_kernel_that_is_wrong_in_a_later_layer(tmp_path, noise, factor):
    model = ending_in(NOISY_TAILS[noise], w2=LATER)
    plan = Workshop(tmp_path, model).build(backend=WrongFor(LATER, factor)).plan
    assert outcomes(plan)[:5] == ONLY_THE_LATER
    assert plan.counts.unexpected_fallback == 1
    assert plan.runtime.ort_fusions


def test_activations_that_do_not_fit_in_memory_are_recorded_in_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(activations, "_HELD_BYTES", 1)
    plan = Workshop(tmp_path, layers(w2=LATER)).build(backend=WrongFor(LATER, -1)).plan
    assert outcomes(plan) == ONLY_THE_LATER


def test_a_model_that_is_wrong_while_its_kernels_agree_leaves_the_source_to_serve(
    tmp_path, monkeypatch
):
    shop = Workshop(tmp_path, layers(w2=LATER))
    plan = shop.build(backend=WrongInTheWholeModel(1.002, monkeypatch)).plan
    assert set(outcomes(plan)) == {"mismatch"}
    assert "in the whole model the output 'y'" in plan.partitions[0].fallback.message
    assert plan.verification.scope == "model"
    assert shop.error(X) < 1e-5


@pytest.mark.parametrize(
    ("tail", "factor", "said"),
    [
        (QUANTISER, -1, "is allowed"),
        ("noise = RandomNormalLike(i) y = Add(i, noise)", 1000, "is allowed"),
        (NOISY_TAILS["chance"], np.nan, "holds NaN"),
        (NOISY_TAILS["amplifier"], np.nan, "holds NaN"),
    ],
)
def test_noise_excuses_no_error_past_its_bound(tmp_path, monkeypatch, tail, factor, said):
    backend = WrongInTheWholeModel(factor, monkeypatch)
    plan = Workshop(tmp_path, ending_in(tail, w2=LATER)).build(backend=backend).plan
    assert "applied" not in outcomes(plan)
    assert said in plan.partitions[0].fallback.message
    assert plan.partitions[0].fallback.unexpected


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
        ("noise = RandomNormalLike(z) y = Add(z, noise)", "draws random numbers"),
        ("phase = Mul(z, big) y = Sin(phase)", "amplifies rounding"),
    ],
)
def test_a_source_that_disagrees_with_itself_alerts_nobody(tmp_path, tail, said):
    plan = Workshop(tmp_path, ending_in(tail, big=np.float32(1e6))).build().plan
    assert (plan.verification.scope, plan.counts.unexpected_fallback) == ("partitions", 0)
    assert plan.counts.applied >= 5
    assert plan.verification.noise_floor > 1e-2
    assert said in plan.verification.note
    assert "'y' was not compared" in plan.verification.note
    assert "each kernel was checked alone, on the activations" in plan.verification.note
    assert plan.runtime.ort_fusions


def test_a_noisy_output_does_not_excuse_a_quiet_one(tmp_path, monkeypatch):
    model = ending_in("y = RandomNormalLike(z)", "float[] y, float[] z", w2=LATER)
    plan = Workshop(tmp_path, model).build(backend=WrongInTheWholeModel(1.01, monkeypatch)).plan
    assert set(outcomes(plan)) == {"mismatch"}


def test_a_near_tie_that_our_rounding_turns_alerts_nobody(tmp_path):
    # The threshold is the source's own result for the sample, which is the nearest of ties.
    z = Workshop(tmp_path / "plain", layers()).expected(X)["y"]
    model = ending_in("y = Greater(z, threshold)", "bool[] y", threshold=z.max() * (1 + 2e-6))
    backend = Wrong(1 + 5e-6, lambda problem, _: getattr(problem, "widths", ()) == (8,))
    plan = Workshop(tmp_path, model).build(backend=backend, samples=[X]).plan
    assert (plan.verification.scope, plan.counts.unexpected_fallback) == ("partitions", 0)
    assert "near tie" in plan.verification.note


def test_a_kernel_that_is_wrong_on_the_sample_alone_does_not_pass_for_a_near_tie(tmp_path):
    # Only inputs as large as the sample's get past the bias, to where the later layer is wrong.
    model = ending_in("y = ArgMax<axis = -1>(z)", "int64[] y", w2=LATER, b1=np.full(48, -50, "f"))
    backend, sample = WrongFor(LATER, -1), {"x": 100 * X["x"]}
    plan = Workshop(tmp_path, model).build(backend=backend, samples=[sample]).plan
    assert outcomes(plan) == ONLY_THE_LATER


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

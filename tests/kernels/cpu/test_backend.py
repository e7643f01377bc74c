from dataclasses import replace

import numpy as np
import pytest

from benchmarks.conformance.accuracy import EPSILON, assert_within, start
from benchmarks.conformance.cases import (
    Case,
    N,
    attention,
    experts,
    floats,
    linear,
    norm,
    preprocess,
    routing,
)
from benchmarks.conformance.harness import load
from fuseline_kernels import targets
from fuseline_kernels.cpu.backend import instruction_sets
from fuseline_kernels.extents import evaluate
from fuseline_kernels.problems.convolution import Convolution
from fuseline_kernels.program import Bucket, Launch, Pointer
from fuseline_kernels.support import Unavailable, Vectorization
from fuseline_kernels.tensors import Tensor, View

IMAGE = floats(N, 1, 4, 4)


@pytest.fixture
def cpu():
    return targets.select("cpu")


def test_the_fastest_instruction_set_is_the_default(monkeypatch):
    monkeypatch.delenv("FUSELINE_CPU_ISA", raising=False)
    assert targets.select("cpu").name == f"cpu-{instruction_sets()[0]}"


def test_an_instruction_set_that_the_machine_lacks_is_refused(cpu, monkeypatch):
    monkeypatch.setenv("FUSELINE_CPU_ISA", "vax")
    with pytest.raises(Unavailable, match=r"vax, but this machine runs only .*baseline"):
        targets.select("cpu")
    with pytest.raises(Exception, match="fuseline kernel: FUSELINE_CPU_ISA is vax"):
        start(cpu, attention(8), {})


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "sm_", "cpu:0", ""])
def test_an_unknown_target_is_refused_with_the_known_ones(name):
    with pytest.raises(Unavailable, match="use cpu, cuda, cuda:N or sm_NN"):
        targets.select(name)


@pytest.mark.parametrize(
    ("problem", "precision", "error", "complaint"),
    [
        (linear(8, 8), "fp16", Unavailable, "compute in fp32"),
        (
            linear(8, 8, inputs=(Tensor(np.dtype("f2"), (N, 8)),)),
            "auto",
            Unavailable,
            "not float16",
        ),
        (linear(8, 8, x=View(0, (1, N))), "auto", Vectorization, "stride 1"),
        (attention(257), "auto", Unavailable, "at most 256"),
        (
            Convolution(inputs=(IMAGE,), outputs=(IMAGE,), channels=1, filters=1, window=(1, 1)),
            "auto",
            Unavailable,
            "no CPU kernel for convolution",
        ),
    ],
)
def test_what_no_kernel_can_run_is_declined_with_a_reason(
    cpu, problem, precision, error, complaint
):
    with pytest.raises(error, match=complaint):
        cpu.candidates(problem, precision)


def test_attention_needs_no_workspace_and_experts_one_linear_in_the_rows(cpu):
    def workspace(problem):
        return cpu.workspace_bytes(problem, cpu.candidates(problem, "auto")[0])

    assert workspace(attention(64)) == 0
    few, some, many = (evaluate(workspace(experts(8, 8, 8, 4, 2)), {"n": n}) for n in (1, 2, 3))
    assert many - some == some - few > 0


def test_weights_of_any_float_type_and_strides_pack_alike(cpu):
    problem = linear(5, 70)
    weight = np.arange(350.0).reshape(5, 70)
    (candidate,) = cpu.candidates(problem, "auto")
    (plain,), (other,) = (
        cpu.pack(problem, candidate, {"weight0": each})
        for each in (weight, np.asfortranarray(weight, np.float16))
    )
    np.testing.assert_array_equal(plain, other)


def test_a_large_bias_costs_one_rounding(backend):
    case = Case("", linear(1000, 20, has_bias=True), ())
    weights, inputs = case.weights() | {"bias0": np.full(20, 3000.0)}, case.inputs({"n": 9})
    (expected,) = case.problem.reference(inputs, weights, {"n": 9})
    assert_within(start(backend, case.problem, weights)(*inputs)[0], expected, 3000 * EPSILON)


def test_a_row_gives_the_same_bits_whatever_its_batch_mates(backend):
    case = Case("", linear(500, 100, activation="gelu"), ())
    run, (x,) = start(backend, case.problem, case.weights()), case.inputs({"n": 300})
    np.testing.assert_array_equal(run(x[7:8])[0], run(x)[0][7:8])


@pytest.mark.parametrize("index", [-1, 4, 2**40])
def test_an_expert_that_does_not_exist_fails_the_run(cpu, index):
    case = Case("", experts(8, 8, 8, 4, 2), (), {2: lambda i: np.full_like(i, index)})
    with pytest.raises(Exception, match=f"fuseline guard: a row chooses expert {index}, but"):
        start(cpu, case.problem, case.weights())(*case.inputs({"n": 3}))


def test_a_router_fed_nan_still_chooses_experts_that_exist(backend):
    case = Case("", routing(4, 6, 2), ())
    shares, indices = start(backend, case.problem, case.weights())(np.full((1, 4), np.nan, "f4"))
    assert np.isnan(shares).all()
    assert indices.tolist() == [[0, 1]]


def test_an_empty_picture_is_not_resized(cpu):
    case = Case("", preprocess((2, 2), "half_pixel"), ())
    with pytest.raises(Exception, match="fuseline guard: an axis of 0 pixels"):
        start(cpu, case.problem, case.weights())(*case.inputs({"b": 1, "n": 0, "m": 3}))


@pytest.mark.parametrize("view", [View(0, (9, 1)), View(0, (8, 1), 1), View(0, (-8, 1))])
def test_a_view_that_leaves_its_tensor_is_never_read(cpu, view):
    case = Case("", linear(8, 8, x=view), ())
    with pytest.raises(
        Exception, match=r"fuseline kernel: argument \d+ of linear .* out of bounds"
    ):
        start(cpu, case.problem, case.weights())(*case.inputs({"n": 3}))


@pytest.mark.parametrize(
    "damage",
    [
        lambda arguments: arguments[:-1],
        lambda arguments: (1.5, *arguments[1:]),
        lambda arguments: (arguments[0] + 1, *arguments[1:]),
        lambda arguments: (*arguments[:-2], Pointer("output", 0, 4), None),
        lambda arguments: (*arguments[:-2], Pointer("output", 1), None),
    ],
    ids=["too few", "wrong kind", "too many rows", "past the end", "no such slot"],
)
def test_a_launch_with_wrong_arguments_fails_cleanly(cpu, damage):
    case = Case("", norm(8), ())
    (candidate,) = cpu.candidates(case.problem, "auto")
    program = cpu.build(case.problem, candidate)
    launch = Launch("norm", damage(program.buckets[0].launches[0].arguments))
    packed = cpu.pack(case.problem, candidate, case.weights())
    with pytest.raises(Exception, match=r"fuseline kernel: .*(out of bounds|malformed)"):
        load(replace(program, buckets=(Bucket((launch,)),)), packed)(*case.inputs({"b": 1, "n": 2}))

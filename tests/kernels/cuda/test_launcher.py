"""The launcher in ORT, staged: what it loads, what it skips and what it refuses."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.conformance.cases import N
from benchmarks.conformance.cuda_accuracy import check, everywhere, load_in_ort
from benchmarks.conformance.cuda_cases import CASES
from fuseline_kernels import targets
from fuseline_kernels.cuda.backend import open_device
from fuseline_kernels.cuda.device import DRIVER_VARIABLE
from fuseline_kernels.program import Pointer, TensorMap
from tests.kernels.cuda.standin import CAPABILITIES
from tests.kernels.cuda.standin.driver.kernel_calls import Module
from tests.kernels.cuda.standin.streams import Context

CASE = CASES["norm-rms"]
(X,) = CASE.inputs({"b": 1, "n": 3})


def build(backend):
    candidate = backend.candidates(CASE.problem, "auto")[0]
    packed = backend.pack(CASE.problem, candidate, CASE.weights())
    return backend.build(CASE.problem, candidate), packed


def altered(backend, arguments=lambda given: given, **code):
    program, packed = build(backend)
    ((launch,),) = (bucket.launches for bucket in program.buckets)
    launch = replace(
        launch, arguments=arguments(launch.arguments), code=replace(launch.code, **code)
    )
    bucket = replace(program.buckets[0], launches=(launch,))
    return load_in_ort(replace(program, buckets=(bucket,)), packed)


def count(standin, kind):
    return sum(isinstance(thing, kind) for thing in standin.objects.values())


def test_equal_cubins_share_a_module_from_creation_until_the_last_session_ends(backend, standin):
    gc.collect()
    before = count(standin, Module)
    runs = [load_in_ort(*build(backend)) for _ in range(3)]
    assert count(standin, Module) == before + 1
    standin.calls.clear()
    runs.pop()(X)
    assert not any(call.startswith(("cuModule", "cuFunc")) for call in standin.calls)
    runs.clear()
    gc.collect()
    assert count(standin, Module) == before


def test_an_empty_grid_is_not_launched(backend, standin):
    (out,) = load_in_ort(*build(backend))(X[:, :0])
    assert out.shape == (1, 0, 70)
    assert not standin.launches


def test_threads_without_a_context_share_a_session(backend, standin):
    run = load_in_ort(*build(backend))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, [X] * 6))
    np.testing.assert_array_equal(results, [run(X)] * 6)


def test_a_session_stays_on_its_card_when_the_thread_moves_to_another(standin):
    run = load_in_ort(*build(targets.select("cuda:1", staged=True)))
    check(targets.select("cuda:0", staged=True), replace(CASE, sizes=CASE.sizes[-1:]), "auto")
    run(X)
    assert [launch.device for launch in standin.launches] == [0, 1]


@pytest.mark.parametrize("axis", range(3))
def test_a_grid_past_the_limit_is_a_guard_error(backend, standin, axis):
    grid = [1, 1, 1]
    grid[axis] = N * (2**16 if axis else 2**31)
    with pytest.raises(Exception, match="fuseline guard: norm needs a grid of"):
        altered(backend, grid=tuple(grid))(X)
    assert not standin.launches


def test_a_fault_fails_the_run_and_leaks_no_memory(backend, standin):
    def held():
        contexts = (each for each in standin.objects.values() if isinstance(each, Context))
        return sum(len(context.memory.blocks) for context in contexts)

    run, before = altered(backend, lambda given: (Pointer("input", 0, 16), *given[1:])), held()
    with pytest.raises(Exception, match=r"fuseline kernel: running the kernels .*ILLEGAL_ADDRESS"):
        run(X)
    assert held() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strides": (0, N * 4)}, "guard: a tensor map of linear can't have .* stride of 12 bytes"),
        ({"shape": (72, N * 2**31)}, "guard: a tensor map of linear can't have an axis of"),
        ({"start": Pointer("input", 0, 4)}, "guard: argument 0 of linear is not aligned to 16"),
        ({"box": (3, 16)}, "kernel: encoding a tensor map for linear failed"),
        ({"start": 0}, "malformed: a tensor map starts at no pointer"),
        ({"shape": (), "strides": (), "box": ()}, "malformed: a tensor map has no axes"),
    ],
)
def test_a_bad_tensor_map_is_refused_before_any_launch(backend, standin, change, message):
    case = CASES["linear-aligned"]
    candidate = everywhere(backend.candidates(case.problem, "auto")[0], 0)
    program = backend.build(case.problem, candidate)
    ((launch,),) = (bucket.launches for bucket in program.buckets)
    x, *rest = launch.arguments
    assert isinstance(x, TensorMap)
    launch = replace(launch, arguments=(replace(x, **change), *rest))
    program = replace(program, buckets=(replace(program.buckets[0], launches=(launch,)),))
    packed = backend.pack(case.problem, candidate, case.weights())
    with pytest.raises(Exception, match=message):
        load_in_ort(program, packed)(*case.inputs({"n": 3}))
    assert not standin.launches


def test_a_small_tensor_is_spared_the_fault_of_blackwells_drivers(standin):
    backend = open_device(CAPABILITIES.index(100), staged=True)
    case = replace(CASES["linear-aligned"], sizes=({"n": 3},))
    candidate = everywhere(backend.candidates(case.problem, "auto")[0], 0)
    check(backend, case, "auto", candidate)
    assert "cuTensorMapEncodeTiled" in standin.calls


def test_code_that_is_no_cubin_never_reaches_the_driver(backend, standin):
    with pytest.raises(Exception, match="fuseline kernel: the program's code is not a cubin"):
        altered(backend, cubin=b".version 8.0")
    assert "cuModuleLoadData" not in standin.calls


def test_a_model_for_another_architecture_fails_to_load(backend):
    with pytest.raises(Exception, match=r"loading a cubin failed: .*sm_80 on sm_90"):
        load_in_ort(*build(targets.select("sm_80")))


@pytest.mark.parametrize(
    ("library", "message"),
    [("libno-such-cuda.so", "driver could not be loaded"), ("libm.so.6", "it lacks cuInit")],
)
def test_without_a_driver_the_model_fails_to_load_and_says_why(monkeypatch, library, message):
    monkeypatch.setenv(DRIVER_VARIABLE, library)
    with pytest.raises(Exception, match=f"fuseline kernel: .*{message}"):
        load_in_ort(*build(targets.select("sm_90")))

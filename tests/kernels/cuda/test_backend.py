"""Support is asked before anything is built, and compiled code can be kept."""

import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.conformance import cases
from benchmarks.conformance.cases import B, N, floats
from benchmarks.conformance.cuda_accuracy import everywhere
from benchmarks.conformance.cuda_cases import CASES
from fuseline_kernels import manifest, targets
from fuseline_kernels.cuda.backend import CudaBackend
from fuseline_kernels.cuda.calls import TritonCall
from fuseline_kernels.cuda.compiler import Compiler
from fuseline_kernels.cuda.device import DRIVER_VARIABLE, Card
from fuseline_kernels.cuda.limits import ARCHITECTURES, DeviceLimits
from fuseline_kernels.cuda.specialization import read_cubins
from fuseline_kernels.extents import evaluate
from fuseline_kernels.support import Execution, InvalidConfig, Unavailable, Vectorization
from fuseline_kernels.tensors import Tensor, View
from tests.kernels.cuda.standin import CAPABILITIES, ROOT

NORM = CASES["norm-rms"].problem


@pytest.fixture
def offline():
    return targets.select("sm_90")


def test_the_manifest_lists_every_architecture_for_each_kernel():
    listed = {
        name: kernel for name, kernel in manifest.load().kernels.items() if kernel.backend == "cuda"
    }
    assert {kernel.capabilities for kernel in listed.values()} == {tuple(ARCHITECTURES)}


@pytest.mark.parametrize("capability", ARCHITECTURES)
def test_a_card_is_described_without_making_a_context(standin, capability):
    index = CAPABILITIES.index(capability)
    backend = targets.select(f"cuda:{index}")
    assert (backend.name, backend.mode, backend.device) == (f"sm_{capability}", "direct", index)
    assert backend.limits == ARCHITECTURES[capability]
    assert "cuDevicePrimaryCtxRetain" not in standin.calls


def test_an_old_card_opens_and_declines_each_problem(standin):
    backend = targets.select(f"cuda:{CAPABILITIES.index(75)}")
    with pytest.raises(Unavailable, match="no kernels for sm_75, only for sm_80"):
        backend.candidates(NORM, "auto")


@pytest.mark.parametrize(
    ("name", "message"), [("cuda:7", "no device cuda:7; the driver sees 7"), ("sm_75", "sm_75")]
)
def test_a_target_that_is_not_there_is_unavailable(standin, name, message):
    with pytest.raises(Unavailable, match=message):
        targets.select(name)


def test_a_missing_driver_is_unavailable(monkeypatch):
    monkeypatch.setenv(DRIVER_VARIABLE, "libno-such-cuda.so")
    with pytest.raises(Unavailable, match="NVIDIA driver could not be loaded"):
        targets.select("cuda")


def test_a_missing_triton_is_unavailable_with_its_remedy(backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for ask in (lambda: backend.candidates(NORM, "auto"), lambda: targets.select("sm_90")):
        with pytest.raises(Unavailable, match=r"install fuseline\[cuda\]"):
            ask()


_LINEAR = cases.linear(8, 8)
_VAST = {"inputs": (floats(2**31, 8),), "outputs": (floats(2**31, 8),), "rows": 2**31}


@pytest.mark.parametrize(
    ("problem", "error", "message"),
    [
        (replace(_LINEAR, inputs=(Tensor(np.dtype(float), (N, 8)),)), Unavailable, "float64"),
        (replace(_LINEAR, inputs=(Tensor(cases.I64, (N, 8)),)), Unavailable, "int64"),
        (replace(_LINEAR, x=View(0, (1, N))), Vectorization, "x has stride n"),
        (replace(_LINEAR, **_VAST), Unavailable, "too large"),
        (cases.linear(0, 8), Unavailable, "inner dimension is 0"),
        (cases.attention(257), Unavailable, "in a head, not 257"),
        (cases.norm(16385), Unavailable, "in a row, not 16385"),
        (cases.routing(8, 513, 2), Unavailable, "experts, not 513"),
        (cases.elementwise((), (floats(),), (View(0, ()),), [("eval", 0)]), Unavailable, "eval"),
    ],
)
def test_a_refusal_is_typed_and_names_its_cause(offline, problem, error, message):
    with pytest.raises(error, match=message):
        offline.candidates(problem, "auto")


def test_a_card_with_too_little_shared_memory_is_unavailable():
    backend = CudaBackend(Card("small", DeviceLimits(90, 16 * 1024, 4)), "offline")
    with pytest.raises(Unavailable, match="shared memory"):
        backend.candidates(cases.attention(256), "auto")


@pytest.mark.parametrize(
    "change", [{"kernel": "cuda_linear"}, {"configs": ()}, {"configs": ((("warps", 3),),)}]
)
def test_a_foreign_candidate_is_an_invalid_config(offline, change):
    with pytest.raises(InvalidConfig):
        offline.build(NORM, replace(offline.candidates(NORM, "auto")[0], **change))


@pytest.mark.parametrize("precision", ["auto", "fp32", "fp16"])
def test_each_problem_has_a_handful_of_distinct_candidates(offline, precision):
    for case in CASES.values():
        candidates = offline.candidates(case.problem, precision)
        assert 1 <= len(set(candidates)) == len(candidates) <= 5, case
        buckets = len(offline.bucket_limits(case.problem, candidates[0]))
        assert {len(candidate.configs) for candidate in candidates} == {buckets}


@pytest.mark.parametrize(
    ("problem", "inputs", "outputs"),
    [
        (cases.norm(37, centred=False, residual=(B, N), saves_sum=True), [2, 4], [2, 4]),
        (NORM, [4], [2]),
        (CASES["attention-padding-bias"].problem, [2, 2, 2, 4], [2]),
        (CASES["routing-top-5"].problem, [4], [4, 8]),
    ],
)
def test_half_precision_leaves_the_stream_masks_and_routers_wide(offline, problem, inputs, outputs):
    program = offline.build(problem, everywhere(offline.candidates(problem, "fp16")[0]))
    assert [tensor.dtype.itemsize for tensor in program.inputs] == inputs
    assert [tensor.dtype.itemsize for tensor in program.outputs] == outputs


@pytest.mark.parametrize("name", ["linear-split", "experts-stray"])
def test_the_workspace_bound_covers_what_is_built(offline, name):
    problem, sizes = CASES[name].problem, {"n": 1000}
    candidate = everywhere(offline.candidates(problem, "auto")[0], 0)
    (bucket,) = offline.build(problem, candidate).buckets
    needed = evaluate(sum(bucket.workspace), sizes)
    assert 0 < needed <= evaluate(offline.workspace_bytes(problem, candidate), sizes)


_REBUILD = """
import pickle, subprocess, sys
from fuseline_kernels import targets
subprocess.Popen.__init__ = None
problem, code = pickle.load(sys.stdin.buffer)
backend = targets.select("sm_90")
backend.preload_code(code)
program = backend.build(problem, backend.candidates(problem, "auto")[0])
pickle.dump((program, "triton" in sys.modules), sys.stdout.buffer)
"""


def test_exported_code_builds_the_same_program_with_no_compiler_and_no_triton(offline):
    candidate = offline.candidates(NORM, "auto")[0]
    program = offline.build(NORM, candidate)
    given = pickle.dumps((NORM, offline.export_code([(NORM, candidate)])))
    rebuilt = subprocess.check_output([sys.executable, "-c", _REBUILD], input=given)
    assert pickle.loads(rebuilt) == (program, False)


def test_damaged_code_is_ignored(offline):
    work = [(NORM, candidate) for candidate in offline.candidates(NORM, "auto")]
    offline.prepare(work)
    code = offline.export_code(work)
    assert len(list(read_cubins(code))) == 2
    assert len(list(read_cubins(code[:100] + b"?" + code[101:]))) == 1
    assert not list(read_cubins(code[:-1])) + list(read_cubins(b"junk"))


def test_a_cubin_holds_no_path(offline):
    program = offline.build(NORM, offline.candidates(NORM, "auto")[0])
    cubin = program.buckets[0].launches[0].code.cubin
    assert not any(text in cubin for text in (bytes(ROOT), b"norm.py", b"/tmp/"))


def test_a_compile_error_or_a_dead_compiler_costs_only_that_kernel(offline):
    work = [(NORM, offline.candidates(NORM, "auto")[0])]
    offline.prepare(work)
    (good,) = read_cubins(offline.export_code(work))
    compiler = Compiler()
    fault = "norm did not compile for sm_90: TypeError: the kernel takes"
    with pytest.raises(Execution, match=fault):
        compiler.cubin(TritonCall("norm.norm", (1,), {"y": 1}).specialization(90))
    child = compiler._idle.get()
    child.process.kill()
    compiler._idle.put(child)
    with pytest.raises(Execution, match="the compiler ended with status -9"):
        compiler.cubin(replace(good.source, warps=8))
    assert compiler.cubin(good.source) == good

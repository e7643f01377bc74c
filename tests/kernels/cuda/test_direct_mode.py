"""The mode that serves, under the test host, which can pass what ORT's provider never would."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.conformance import cases
from benchmarks.conformance.cases import F32, M, floats
from benchmarks.conformance.cuda_accuracy import check, everywhere
from benchmarks.conformance.cuda_cases import CASES
from benchmarks.conformance.cuda_host import OperatorError, Value, api
from fuseline_kernels import targets
from fuseline_kernels.problems.attention import Attention
from fuseline_kernels.tensors import View

pytestmark = pytest.mark.usefixtures("standin")


def node_of(host, case, bucket=-1):
    backend = targets.select("cuda")
    candidate = everywhere(backend.candidates(case.problem, "auto")[0], bucket)
    packed = backend.pack(case.problem, candidate, case.weights())
    return host(backend.build(case.problem, candidate), packed)


@pytest.mark.parametrize("name", ["linear-split", "experts-stray"])
def test_launches_go_to_the_stream_from_another_thread_and_free_their_scratch(standin, host, name):
    backend, case = targets.select("cuda"), CASES[name]
    check(backend, case, "bf16", everywhere(backend.candidates(case.problem, "bf16")[0], 0), host)
    (node,) = host.nodes
    assert {launch.stream for launch in standin.launches} == {node.stream.value}
    assert threading.get_ident() not in {launch.thread for launch in standin.launches}
    assert len(node.scratch_taken) == len(case.sizes)
    assert node.scratch_freed == node.scratch_taken


def test_a_misaligned_tensor_is_refused_before_it_can_fault_and_scratch_is_freed(standin, host):
    node = node_of(host, CASES["linear-split-gated"], 0)
    with pytest.raises(OperatorError, match="guard: argument 0 of linear is not aligned to 16"):
        node.compute(node.upload(np.ones((2, 1100), F32), skew=4))
    assert not standin.launches
    assert node.scratch_taken
    assert node.scratch_freed == node.scratch_taken


def test_rows_past_32_bits_are_refused(host):
    node = node_of(host, CASES["linear-aligned"])
    with pytest.raises(OperatorError, match=r"guard: expected n <= \d+, but 2147483648 >"):
        node.compute(api().handle(Value(F32, (2**31, 72), 0)))


_FAR = floats(2, M)
_HEADS = {"batch": (2,), "queries": 1, "keys": 1, "head_size": 16, "value_size": 16, "scale": 1.0}
FAR_READERS = {
    "linear": replace(
        cases.linear(16, 16), inputs=(_FAR,), outputs=(floats(2, 16),), rows=2, x=View(0, (M, 1))
    ),
    "elementwise": cases.elementwise((2, 16), (_FAR,), (View(0, (M, 1)),), [("abs", 0)]),
    "attention": Attention(
        inputs=(_FAR,),
        outputs=(floats(2, 16),),
        **dict.fromkeys("qkv", View(0, (M, 16, 1))),
        out=View(0, (16, 16, 1)),
        **_HEADS,
    ),
}


@pytest.mark.parametrize("name", FAR_READERS)
def test_offsets_past_32_bits_are_reached(host, name):
    """Each problem copies the start of two rows that lie 2^31 elements apart."""
    problem, backend, pitch = FAR_READERS[name], targets.select("cuda"), 2**31 + 16
    candidate = backend.candidates(problem, "auto")[0]
    packed = backend.pack(problem, candidate, {"weight0": np.eye(16)})
    node = host(backend.build(problem, candidate), packed)
    address, rows = node.allocate(2 * pitch * 4), np.arange(32, dtype=F32).reshape(2, 16)
    for row, data in enumerate(rows):
        node.write(address + row * pitch * 4, data)
    (out,) = node.compute(api().handle(Value(F32, (2, pitch), address)))
    node.wait()
    np.testing.assert_array_equal(node.download(out), rows)

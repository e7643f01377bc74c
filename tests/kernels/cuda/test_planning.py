"""What the planner does with CUDA kernels: their formats, their buckets, and a fault in one."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from fuseline_kernels import targets
from fuseline_kernels.problems.norm import Norm
from fuseline_kernels.program import Pointer
from fuseline_planner.contract.errors import DeviceLost
from fuseline_planner.contract.journal import interrupted
from tests.planner.building import Workshop, normal, outcomes
from tests.planner.faulty import relaunched
from tests.planner.nets import Net

pytestmark = pytest.mark.slow


def operators(workshop):
    return [node.op_type for node in onnx.load(workshop.output / "model.onnx").graph.node]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_row_with_8000_in_it_stays_in_half_precision(backend, tmp_path, precision):
    """Its square is past fp16, and at that size 16 bits would lose what each layer adds."""
    net = Net()
    x = net.input("x", 5, 32)
    for _ in range(2):
        x = x + net.linear(net.rms_norm(x, 32), 32, 32)
    workshop, feeds = Workshop(tmp_path, net.model(net.rms_norm(x, 32), x)), {"x": normal(5, 32)}
    feeds["x"][:, 3] = 8000
    plan = workshop.build(backend=backend, precision=precision, samples=[feeds]).plan
    assert set(outcomes(plan)) == {"applied"}
    assert not any(part.note for part in plan.partitions)
    assert workshop.error(feeds) <= plan.verification.tolerance
    added, wanted = (
        outputs[x.name][:, 3] - 8000
        for outputs in (workshop.runner().run(feeds).outputs, workshop.expected(feeds))
    )
    np.testing.assert_allclose(added, wanted, rtol=plan.verification.tolerance)


def test_a_chain_of_convolutions_is_converted_only_at_its_ends(backend, tmp_path):
    net = Net()
    x = first = net.Relu(net.Conv(net.input("x", 1, 8, 5, 5), net.weight(8, 8, 1, 1)))
    for _ in range(2):
        x = net.Relu(net.Conv(x, net.weight(8, 8, 1, 1)) + first)
    workshop = Workshop(tmp_path, net.model(x))
    workshop.build(backend=backend, precision="fp16")
    assert operators(workshop) == ["CudaProgram"] * (1 + 3 + 1)


@pytest.mark.parametrize("shape", [("n", 32), (1, "n", 32)], ids=["batch", "length"])
def test_each_bucket_is_verified_where_only_one_axis_varies(card, standin, tmp_path, shape):
    net, card.multiprocessors = Net(), 8  # so that the last bucket is past the usual examples
    workshop = Workshop(tmp_path, net.model(net.Relu(net.input("x", *shape) @ net.weight(32, 32))))
    workshop.build(backend=targets.select("cuda"))
    compiled = {path.read_bytes() for path in workshop.output.glob("kernels/*.cubin")}
    assert len(compiled) > 1
    assert {launch.cubin.image() for launch in standin.launches} == compiled


def test_a_fault_on_the_card_costs_that_kernel_and_not_the_upload(backend, tmp_path, monkeypatch):
    honest = backend.build

    def overrunning(problem, candidate):
        def astray(launches):
            (launch,) = launches
            return (replace(launch, arguments=(Pointer("input", 0, 16), *launch.arguments[1:])),)

        program = honest(problem, candidate)
        return relaunched(program, astray) if isinstance(problem, Norm) else program

    monkeypatch.setattr(backend, "build", overrunning)
    net, journal = Net(), tmp_path / "journal"
    model = net.model(net.Relu(net.rms_norm(net.input("x", 5, 32), 32) @ net.weight(32, 32)))
    workshop = Workshop(tmp_path, model)
    with pytest.raises(DeviceLost):
        workshop.build(backend=backend, journal=journal)
    assert interrupted(journal)
    plan = workshop.build(backend=backend, journal=journal).plan
    assert outcomes(plan) == ["execution", "applied"]
    assert workshop.error({"x": normal(5, 32)}) <= plan.verification.tolerance

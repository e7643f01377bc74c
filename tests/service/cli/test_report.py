import pytest

from fuseline_planner.contract.plan import Placement, Speedup
from fuseline_service.cli.report import print_plan
from tests.planner.building import Workshop, layers
from tests.planner.nets import Net


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return Workshop(tmp_path_factory.mktemp("plan"), layers()).build().plan


@pytest.mark.parametrize(
    ("planned_ms", "noise", "verdict", "words"),
    [
        (
            1,
            0.02,
            "faster",
            "1.00 ms, 1.67 times as fast as stock ONNX Runtime (1.67 ms; noise 2%)",
        ),
        (1, 0.7, "same", "1.00 ms, within the noise of stock ONNX Runtime (1.67 ms; noise 70%)"),
        (
            3.34,
            0,
            "slower",
            "3.34 ms, 2.00 times as slow as stock ONNX Runtime (1.67 ms; noise 0%)",
        ),
        (1, None, None, "1.00 ms, beside stock ONNX Runtime (1.67 ms; noise not measured)"),
    ],
)
def test_a_ratio_is_given_only_beyond_the_noise(plan, capsys, planned_ms, noise, verdict, words):
    timed = Speedup(
        shapes={"x": (2, 9)}, stock_ms=1.67, planned_ms=planned_ms, noise=noise, verdict=verdict
    )
    print_plan(plan.model_copy(update={"speedup": (timed,)}))
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first == "Work share: 100% of the model's arithmetic runs on Fuseline's kernels"
    assert last == f"Speed at x=2x9: {words}"


def test_the_layers_types_and_a_suggestion_are_printed(plan, capsys):
    print_plan(plan)
    assert "Layers with weights" not in capsys.readouterr().out
    *first, last = plan.partitions
    rounded = [part.model_copy(update={"precision": part.precision and "int8"}) for part in first]
    print_plan(plan.model_copy(update={"partitions": (*rounded, last), "suggestion": "try it"}))
    printed = " ".join(capsys.readouterr().out.split())
    assert f"Layers with weights: 3 in int8, 1 in fp32 In fp32: {last.nodes[0]} Verified" in printed
    assert printed.endswith("Suggestion: try it")


def test_the_reason_why_texts_of_different_lengths_run_apart_is_printed(tmp_path, capsys):
    net = Net()
    x = net.input("x", "batch", "seq", 8)
    plan = Workshop(tmp_path, net.model(net.Relu(x - x.mean(1)))).build().plan
    print_plan(plan)
    printed = " ".join(capsys.readouterr().out.split())
    assert "Batching is on" in printed
    assert "Texts of different lengths can't share a batch: padding could change" in printed
    assert "export the model with an attention mask as an input" in printed


@pytest.mark.parametrize(
    ("placement", "lines"),
    [
        (
            Placement(cuda_graphs=True),
            "Placement: every node runs on the card, with no copies between host and card within a"
            " run CUDA graphs are on",
        ),
        (
            Placement(host_nodes=tuple("abcdef"), copies=1, reason="it copies"),
            "Placement: 6 nodes on the host (a, b, c, d, e, ...), with 1 copy between host and card"
            " within a run CUDA graphs are off: it copies",
        ),
    ],
)
def test_the_nodes_on_the_host_are_printed_with_their_cost(plan, capsys, placement, lines):
    print_plan(plan.model_copy(update={"placement": placement}))
    assert " ".join(capsys.readouterr().out.split()).endswith(lines)

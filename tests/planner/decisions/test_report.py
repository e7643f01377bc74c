import itertools

import pytest

from fuseline_kernels.targets import select
from fuseline_planner.contract.options import Options
from fuseline_planner.decisions import report
from fuseline_planner.decisions.policy import Policy
from fuseline_planner.graph import capture
from fuseline_planner.loading.load import load_model
from fuseline_planner.pipeline.recognition import recognise
from fuseline_planner.probes.sizes import Sizer
from fuseline_planner.tuning.scales import LARGE
from tests.planner.building import FIXTURES, parse, save


def described(path, **options):
    graph, found = recognise(load_model(path))
    policy = Policy(select("cpu"), Options(**options), Sizer(graph).assign(LARGE["cpu"]))
    return report.describe(graph, {part: policy.decide(part) for part in found.partitions}, policy)


def test_a_shared_view_flows_from_what_computed_it_and_not_from_its_first_reader(tmp_path):
    model = parse("""
        (float[n, 4, 2] x) => (float[n, 8] y, float[n, 8] z)
        <int64[2] flat = {-1, 8}, float[8] gain = {1, 2, 3, 4, 5, 6, 7, 8}> {
            waves = Sin(x)
            view = Reshape(waves, flat)
            y = LayerNormalization(view, gain)
            z = LayerNormalization<epsilon = 0.1>(view, gain)
        }
    """)
    assert [(part.operators, part.reads) for part in described(save(tmp_path, model))] == [
        (("Sin",), ()),
        (("Reshape", "LayerNormalization"), (0,)),
        (("LayerNormalization",), (0,)),
    ]


@pytest.mark.parametrize("exporter", ["dynamo", "script"])
def test_a_residual_norm_reads_its_branch_and_the_stream(exporter):
    parts = described(FIXTURES / f"minilm.{exporter}.onnx")
    norms = [part for part in parts if part.engine == "residual_norm"]
    assert [part.reads for part in norms[1:]] == [
        (before.id, part.id - 1) for before, part in itertools.pairwise(norms)
    ]
    assert all(source < part.id for part in parts for source in part.reads)


def test_an_exception_in_a_capture_rule_is_an_unexpected_fallback(tmp_path, monkeypatch):
    def broken(site):
        raise KeyError("a slip")

    monkeypatch.setitem(capture.RULES, "Softmax", broken)
    [part] = described(save(tmp_path, parse("(float[n] x) => (float[n] y) { y = Softmax(x) }")))
    assert (part.engine, part.state, part.fallback.unexpected) == ("capture", "fallback", True)
    assert "a slip" in part.fallback.message


def test_partitions_name_the_uploaded_nodes_and_not_those_of_their_expansion():
    path = FIXTURES / "published/minilm.O2.onnx"
    names = {node.name for node in load_model(path).graph}
    parts = described(path)
    assert {name for part in parts for name in part.nodes} <= names
    assert any("Attention" in part.operators for part in parts if part.engine == "attention")

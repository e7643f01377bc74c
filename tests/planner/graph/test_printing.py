from fuseline_planner.graph.printing import format_graph
from fuseline_planner.loading.load import load_model
from fuseline_planner.pipeline.recognition import recognise
from tests.planner.building import FIXTURES, save
from tests.planner.nets import Net


def printed(path):
    graph, found = recognise(load_model(path))
    return format_graph(graph, found.partitions)


def test_operations_are_shown_with_their_views_nodes_and_partitions(tmp_path):
    net = Net()
    x = net.input("x", "batch", 8).cut(1, 2, 6) @ net.weight(3, 4, name="w").transpose(1, 0)
    y = net.Sin(net.Softmax(x) * 2.0 + net.input("shift", 5, 3))
    net.nodes[-1].name = "two\nlines"
    assert printed(save(tmp_path, net.model(y))).splitlines() == [
        "inputs",
        "  x: float32[5, 8]",
        "  shift: float32[5, 3]",
        "partition 0: linear_epilogue",
        "  %0: float32[5, 3] = matmul",
        "      x: float32[5, 4] strides [8, 1] offset 2",
        "      constant(w): float32[4, 3] strides [1, 4]",
        "      from MatMul MatMul2",
        "partition 1: portable",
        "  %1: float32[5, 3] = softmax axes=[1]",
        "      %0: float32[5, 3]",
        "      from Softmax Softmax3",
        "partition 2: elementwise",
        "  %2: float32[5, 3] = mul",
        "      %1: float32[5, 3]",
        "      2: float32[5, 3]",
        "      from Mul Mul4",
        "  %3: float32[5, 3] = add",
        "      %2: float32[5, 3]",
        "      shift: float32[5, 3]",
        "      from Add Add5",
        "  %4: float32[5, 3] = sin",
        "      %3: float32[5, 3]",
        "      from Sin two lines",
        "outputs",
        "  Sin6.0 = %4: float32[5, 3]",
    ]


def test_each_partition_of_a_real_export_is_shown_with_its_repeated_heads():
    graph, found = recognise(load_model(FIXTURES / "smollm.script.onnx"))
    text = format_graph(graph, found.partitions)
    assert all(f"partition {part.id}: {part.engine}\n" in text for part in found.partitions)
    assert text.count("\n      from ") == len(graph.operations)
    assert ":0)" in text  # a factor of stride 0, within the axis of heads
    assert " object at " not in text

"""From a loaded model to its semantic graph and its partitions."""

import gc

import onnx_ir as ir

from fuseline_planner.engines import ENGINES
from fuseline_planner.graph.capture import capture
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.partition.partitioner import partition
from fuseline_planner.partition.partitions import Partitioning


def recognise(model: ir.Model) -> tuple[SemanticGraph, Partitioning]:
    # Nearly all that is made here stays, so the collector's passes over it find nothing. They took
    # a quarter of the time at 48,000 nodes, and their share grows with the graph.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        graph = capture(model)
        return graph, partition(graph, ENGINES)
    finally:
        if was_collecting:
            gc.enable()

"""Makes up the tensors that one partition reads."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from fuseline_kernels.extents import evaluate
from fuseline_kernels.problems.attention import Attention, Bias
from fuseline_kernels.problems.experts import Experts
from fuseline_kernels.tensors import Array, Sizes
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.partition.partitions import Partition
from fuseline_planner.probes.contents import contents, limits, mask


def partition_inputs(
    graph: SemanticGraph,
    partition: Partition,
    values: Iterable[ir.Value],
    sizes: Sizes,
    rng: np.random.Generator,
) -> dict[str, Array] | None:
    """None if one of `values` has no known shape, or none that is possible at these sizes."""
    biases: set[ir.Value] = set()
    expert_counts: dict[ir.Value, int] = {}
    for call in partition.calls:
        if isinstance(call.problem, Attention):
            slots = (m.values.slot for m in call.problem.masks if isinstance(m, Bias))
            biases.update(call.inputs[slot] for slot in slots)
        elif isinstance(call.problem, Experts):
            expert_counts[call.inputs[2]] = call.problem.experts

    feeds = {}
    for value in values:
        if (tensor := graph.tensor(value)) is None:
            return None
        shape = tuple(evaluate(extent, sizes) for extent in tensor.shape)
        if min(shape, default=0) < 0:
            return None
        if value in expert_counts:
            ranks = rng.random((*shape[:-1], expert_counts[value])).argsort(-1)
            made = ranks[..., : shape[-1]]
        elif value in biases:
            # Half the lowest number: two such masks may be added, and their sum must stay finite.
            lowest = float(limits(tensor.dtype).min) / 2
            made = np.where(mask(shape, rng), rng.standard_normal(shape), lowest)
        else:
            made = contents(graph, value, shape, tensor.dtype, rng, length=1)
        feeds[value.name or ""] = np.require(made, tensor.dtype, "C")
    return feeds

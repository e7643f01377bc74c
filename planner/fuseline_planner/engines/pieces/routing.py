"""The router of a mixture of experts: a projection, a Softmax and a TopK."""

from fuseline_kernels.problems.experts import Routing
from fuseline_kernels.problems.problem import Weights
from fuseline_planner.engines.pieces.projections import projection_behind
from fuseline_planner.graph.layout import merged
from fuseline_planner.graph.values import Operation, Value
from fuseline_planner.partition.claims import Claims
from fuseline_planner.partition.operands import Operands
from fuseline_planner.partition.partitions import Call


def over_last_axis(operation: Operation | None) -> Operation | None:
    if operation is None:
        return None
    rank = len(operation.inputs[0].shape)
    axes = operation.attributes.get("axes", [operation.attributes.get("axis", -1) % rank])
    return operation if axes == [rank - 1] else None


def router_before(
    claims: Claims, top: Operation, shares: Value
) -> tuple[list[Operation], Call] | None:
    """TopK of a Softmax, perhaps renormalised, or the Softmax of a TopK, which is the same."""
    logits, (best, indices) = top.inputs[0], top.outputs
    chosen, last = best.shape[-1], over_last_axis(claims.made_by(shares, "softmax"))
    operations = [top, *filter(None, [last])]
    if last is None and (softmax := over_last_axis(claims.made_by(logits, "softmax"))):
        operations.append(softmax)
        logits, last = softmax.inputs[0], claims.made_by(shares, "div")
        total = last and over_last_axis(claims.made_by(last.inputs[1].root, "sum_over"))
        if last and total and total.inputs[0].same_elements(best):
            if last.inputs[1].layout.flat != merged([(total.result.size, 1), (chosen, 0)]):
                return None
            operations += [last, total]
        elif last:
            return None
    elif last is None:
        return None
    projection = projection_behind(claims, logits) if logits.whole else None
    if projection is None or not (last.inputs[0] if last else shares).same_elements(best):
        return None
    if projection.integers:  # the router's kernel has float weights, and does not round its rows
        return None
    operations += projection.operations
    plain = top.attributes.get("largest", 1) and top.attributes.get("sorted", 1)
    leaks = set(claims.graph.escaping(operations)) - {shares.root, indices}
    if not plain or leaks or not isinstance(chosen, int) or logits.shape[-1] != projection.size[1]:
        return None

    operands = Operands(claims, top)
    operands.read_dense(projection.x)
    operands.write_dense(shares.root)
    operands.write_dense(indices)
    problem = Routing(
        inputs=operands.inputs,
        outputs=operands.outputs,
        rows=projection.rows,
        depth=projection.size[0],
        experts=projection.size[1],
        chosen=chosen,
        has_bias=bool(projection.biases),
        renormalised=last is not None,
    )

    def weights() -> Weights:
        arrays = (projection.matrix(), projection.bias())
        return dict(zip(problem.weight_shapes(), arrays, strict=False))

    return operations, operands.call(problem, weights)

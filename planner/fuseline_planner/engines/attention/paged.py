"""The attention of a step model, which reads and extends a paged cache."""

from fuseline_kernels.problems.paged_attention import PagedAttention
from fuseline_planner.engines.pieces import rotation
from fuseline_planner.graph.values import Operation
from fuseline_planner.partition.claims import Claims, Match, fixed
from fuseline_planner.partition.operands import Operands, in_rows, view

KIND = "paged_attention"


def match(claims: Claims, anchor: Operation) -> Match:
    q, k, v, *cache_and_places = anchor.inputs
    operands = Operands(claims, anchor)
    q_view, k_view, v_view = (view(operands.read(x, in_rows(3))) for x in (q, k, v))
    for value in cache_and_places:
        operands.read_dense(value)
    operands.write_dense(anchor.result, keeps_shape=True)
    problem = PagedAttention(
        inputs=operands.inputs,
        outputs=operands.outputs,
        rows=q.shape[0],
        heads=fixed(q.shape[1], anchor, "the number of heads"),
        groups=fixed(k.shape[1], anchor, "the number of key heads"),
        head_size=fixed(k.shape[2], anchor, "the head size"),
        value_size=fixed(v.shape[2], anchor, "the head size"),
        q=q_view,
        k=k_view,
        v=v_view,
        scale=anchor.attributes["scale"],
        window=anchor.attributes["window"],
    )
    # On CUDA the rotations are left for the projections' epilogue.
    behind = (claims.made_by(x.root, *rotation.KINDS) for x in (q, k) if claims.target == "cpu")
    rotations = list(dict.fromkeys(filter(None, behind)))
    calls = [rotation.rotary_call(claims, operation) for operation in rotations]
    return Match([anchor, *rotations], [anchor.result], [*calls, operands.call(problem)])

"""What the graph alone shows about batching and padding, in the plan's terms."""

from contextlib import suppress
from dataclasses import dataclass

from fuseline_kernels.extents import symbol_name
from fuseline_planner.contract.batching import Batching, Padding
from fuseline_planner.contract.errors import InvalidOptions
from fuseline_planner.contract.options import Options
from fuseline_planner.engines import attention
from fuseline_planner.engines.attention.block import Block
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.values import Operation
from fuseline_planner.independence.packing import Packing, packing
from fuseline_planner.independence.rows import RowTracker, independent_rows, required_inputs
from fuseline_planner.independence.tokens import AppendedPadding, SkippedPadding
from fuseline_planner.independence.tracking import NotIndependent
from fuseline_planner.partition.claims import Claims, Declined
from fuseline_planner.partition.partitions import Partitioning

_SUGGESTION = (
    'masked tokens do not reach the others, so the option "padding": "skip" would save their work'
)


@dataclass(frozen=True)
class Independence:
    batching: Batching
    padding: Padding | None = None
    packing: Packing | None = None  # only if padding is to be skipped


def analyse(graph: SemanticGraph, found: Partitioning, options: Options) -> Independence:
    """Raises `InvalidOptions` if padding is to be skipped, and that can't be shown to be safe."""
    result = None
    try:
        rows = independent_rows(graph)
        reason = "each row of the outputs depends on its own row of the inputs alone"
        result = Independence(Batching(enabled=True, reason=reason))
        result = Independence(result.batching, *_padding(rows, found, options.padding == "skip"))
    except NotIndependent as refusal:
        if options.padding == "skip":
            raise InvalidOptions(
                f'padding can\'t be skipped in this model: {refusal}; use "padding": "keep"'
            ) from None
        result = result or Independence(Batching(enabled=False, reason=str(refusal)))
    if options.batching == "off":
        off = Batching(enabled=False, reason="the option batching is off")
        return Independence(off, result.padding, result.packing)
    return result


def _padding(rows: RowTracker, found: Partitioning, skip: bool) -> tuple[Padding, Packing | None]:
    blocks, inputs = _attention_blocks(rows.graph), required_inputs(rows.graph)
    names = [name for name, x in inputs.items() if len(x.shape) == 2 and symbol_name(x.shape[1])]
    refusals = []
    # The name only decides which input's refusal is reported.
    for name in sorted(names, key=lambda name: "mask" not in name.lower()):
        skipping = SkippedPadding(rows, inputs[name], blocks)
        try:
            token_inputs, outputs = skipping.inputs(), skipping.outputs()
        except NotIndependent as refusal:
            refusals.append(refusal)
            continue
        packed = packing(skipping, outputs, found.partitions)
        if not packed.calls:
            raise NotIndependent("none of its products or norms can run on the real tokens alone")
        extensible = False
        with suppress(NotIndependent):
            extensible = AppendedPadding(rows, inputs[name], blocks).outputs() == outputs
        padding = Padding(
            mask=name,
            inputs=tuple(token_inputs),
            outputs=outputs,
            skipped=skip,
            extensible=extensible,
            note=_saving(packed) if skip else _SUGGESTION,
        )
        return padding, packed if skip else None
    raise (
        refusals[0]
        if refusals
        else NotIndependent(
            "no input can be a mask of shape [batch, tokens], with both axes dynamic"
        )
    )


def _saving(packed: Packing) -> str:
    calls = [
        part.calls[-1] for part in packed.partitions if part.engine == "attention" and part.calls
    ]
    if all(call in packed.calls for call in calls):
        return "masked tokens cost no work"
    return "masked tokens cost no products or norms, but an attention with a dense mask spans them"


def _attention_blocks(graph: SemanticGraph) -> dict[Operation, Block]:
    claims, blocks = Claims(graph), {}
    for operation in graph.operations:
        with suppress(Declined):
            if operation.kind in attention.ENGINE.anchors and (
                block := attention.read(claims, operation)
            ):
                blocks[operation] = block
    return blocks

"""What the graph alone shows about batching and padding, in the plan's terms."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ParamSpec, Self, TypeVar

from fuseline_kernels.extents import symbols
from fuseline_planner.contract.batching import Batching, Padding
from fuseline_planner.contract.errors import InvalidOptions
from fuseline_planner.contract.options import Options
from fuseline_planner.engines import attention
from fuseline_planner.engines.attention.block import Block
from fuseline_planner.graph.semantic import SemanticGraph
from fuseline_planner.graph.values import FLOATS, Operation, Value
from fuseline_planner.independence.appending import AppendedPadding
from fuseline_planner.independence.packing import Packing, packing
from fuseline_planner.independence.rows import RowTracker, independent_rows, required_inputs
from fuseline_planner.independence.skipping import SkippedPadding
from fuseline_planner.independence.tracking import NotIndependent
from fuseline_planner.partition.partitions import Partitioning

P = ParamSpec("P")
T = TypeVar("T")
_SUGGESTION = (
    'masked tokens do not affect the others, so the option "padding": "skip" would save their work'
)
_NO_MASK = "no input can be a mask of shape [batch, tokens], with both axes dynamic"


@dataclass(frozen=True)
class Independence:
    batching: Batching
    padding: Padding | None = None  # None only where no input is a sequence of varying length
    packing: Packing | None = None  # only if padding is to be skipped

    def without_batching(self, reason: str) -> Self:
        update = {"reason": f"batching is off: {reason}"}
        padding = self.padding and self.padding.model_copy(update=update)
        return replace(self, batching=Batching(enabled=False, reason=reason), padding=padding)


def analyse(graph: SemanticGraph, found: Partitioning, options: Options) -> Independence:
    """Raises `InvalidOptions` if padding is to be skipped, and that can't be shown to be safe."""
    if options.padding == "auto":
        with suppress(InvalidOptions):
            skipping = analyse(graph, found, options.model_copy(update={"padding": "skip"}))
            if skipping.padding and skipping.padding.extensible:
                return skipping
    skip = options.padding == "skip"
    reason = "each row of the outputs depends on its own row of the inputs alone"
    batching = Batching(enabled=True, reason=reason)
    try:
        rows = independent_rows(graph)
    except NotIndependent as refusal:
        if skip:
            raise _cannot_skip(refusal) from None
        result = Independence(batching, _no_padding(graph, str(refusal)))
        result = result.without_batching(str(refusal))
    else:
        result = Independence(batching, *_padding(rows, found, skip))
    if options.batching == "off":
        return result.without_batching("the option batching is off")
    return result


def _cannot_skip(cause: object) -> InvalidOptions:
    return InvalidOptions(
        f'padding can\'t be skipped in this model: {cause}; use "padding": "keep"'
    )


def _no_padding(graph: SemanticGraph, reason: str) -> Padding | None:
    """What the plan says where no mask was found."""
    if not any(_is_sequence(*port) for port in required_inputs(graph).items()):
        return None
    note = "no input was found to be a mask that stops padding from changing the answer"
    return Padding(
        mask="", inputs=(), outputs={}, skipped=False, extensible=False, note=note, reason=reason
    )


def _is_sequence(name: str, value: Value) -> bool:
    """Token ids, a mask, or a vector for each token, of any length."""
    rank = 3 if value.dtype in FLOATS and not _is_called_mask(name) else 2
    return len(value.shape) == rank and not isinstance(value.shape[1], int)


def _is_called_mask(name: str) -> bool:
    """A name only decides what is tried first, and how a refusal is worded."""
    return "mask" in name.lower()


def _padding(
    rows: RowTracker, found: Partitioning, skip: bool
) -> tuple[Padding | None, Packing | None]:
    blocks, inputs = attention.attention_blocks(rows.graph), required_inputs(rows.graph)
    names = [name for name, x in inputs.items() if len(x.shape) == 2 and symbols(x.shape[1])]
    first: tuple[object, object] | None = None
    for name in sorted(names, key=lambda name: not _is_called_mask(name)):
        skipping = _tried(_skipping, rows, name, blocks, found)
        appending = _tried(_appending, rows, name, blocks)
        if not isinstance(skipping, NotIndependent):
            padding, packed = skipping
            if isinstance(appending, NotIndependent):
                padding = padding.model_copy(update={"reason": _advice(appending, inputs)})
            elif appending.outputs == padding.outputs or not skip:
                padding = appending
            else:  # the plan has one list of outputs, both to zero and to cut
                reason = (
                    "an output is computed at masked tokens too; to batch texts of different"
                    ' lengths, use "padding": "keep"'
                )
                padding = padding.model_copy(update={"reason": reason})
            note = _saving(packed) if skip else _SUGGESTION
            padding = padding.model_copy(update={"skipped": skip, "note": note})
            return padding, packed if skip else None
        if isinstance(appending, Padding) and not skip:
            note = f"the work on masked tokens can't be skipped: {skipping}"
            return appending.model_copy(update={"note": note}), None
        first = first or (skipping, appending)
    why_not_skipped, why_not_appended = first or (_NO_MASK, _NO_MASK)
    if skip:
        raise _cannot_skip(why_not_skipped)
    return _no_padding(rows.graph, _advice(why_not_appended, inputs)), None


def _tried(attempt: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | NotIndependent:
    try:
        return attempt(*args, **kwargs)
    except NotIndependent as refusal:
        return refusal


def _skipping(
    rows: RowTracker, name: str, blocks: Mapping[Operation, Block], found: Partitioning
) -> tuple[Padding, Packing]:
    tracker = SkippedPadding(rows, required_inputs(rows.graph)[name], blocks)
    inputs, outputs = tuple(tracker.inputs()), tracker.outputs()
    packed = packing(tracker, outputs, found.partitions)
    if not packed.calls:
        raise NotIndependent("none of its products or norms can run on the real tokens alone")
    padding = Padding(
        mask=name, inputs=inputs, outputs=outputs, skipped=False, extensible=False, note=""
    )
    return padding, packed


def _appending(rows: RowTracker, name: str, blocks: Mapping[Operation, Block]) -> Padding:
    tracker = AppendedPadding(rows, required_inputs(rows.graph)[name], blocks)
    inputs, outputs = tuple(tracker.inputs()), tracker.outputs()
    return Padding(
        mask=name,
        inputs=inputs,
        outputs=outputs,
        skipped=False,
        extensible=True,
        note="",
        past=tracker.past_port(),
        full_masks_only=tracker.full_masks_only,
    )


def _advice(cause: object, inputs: Iterable[str]) -> str:
    if any(map(_is_called_mask, inputs)):
        remedy = "export the model so that its mask hides padding there"
    else:
        remedy = "export the model with an attention mask as an input"
    return f"padding could change the answer: {cause}; {remedy}, or send texts of equal length"


def _saving(packed: Packing) -> str:
    calls = [
        part.calls[-1] for part in packed.partitions if part.engine == "attention" and part.calls
    ]
    if all(call in packed.calls for call in calls):
        return "masked tokens cost no work"
    return "products and norms skip masked tokens, but attention with a dense mask computes them"

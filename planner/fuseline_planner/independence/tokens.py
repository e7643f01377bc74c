"""What the analyses of padding share: tokens that a mask hides must not reach the others."""

from collections.abc import Mapping
from typing import ClassVar

import onnx_ir as ir

from fuseline_kernels.extents import Extent, symbols
from fuseline_planner.engines.attention.block import Block
from fuseline_planner.graph.masks import Visibility
from fuseline_planner.graph.values import Operation, Value
from fuseline_planner.independence import strides
from fuseline_planner.independence.axis_maps import labelled
from fuseline_planner.independence.mask_values import HIDDEN, MaskEvaluator, origin
from fuseline_planner.independence.rows import RowTracker, required_inputs
from fuseline_planner.independence.tracking import (
    AxisTracker,
    NotIndependent,
    describe,
)


class TokenTracker(AxisTracker):
    """Besides what works token by token, it accepts masked attention and masked pooling."""

    noun = "the tokens"
    outermost = False
    may_count = True
    hidden: ClassVar[float]  # a maximum ignores the tokens that are set to this or less
    fixed_positions: ClassVar[tuple[int, ...]]  # that may be read whatever the mask says

    def __init__(self, rows: RowTracker, mask: Value, blocks: Mapping[Operation, Block]) -> None:
        super().__init__(rows.graph, mask.shape[1], {})
        self.rows, self.mask, self.blocks = rows, mask, blocks
        self.fixed_reads: set[int] = set()
        self.uses_mask = False
        self.past: Extent = 0  # entries of the mask that are for a key-value cache
        self.masked: set[Value] = set()  # roots computed from the mask, so needed at masked tokens
        self.interior = {part for block in blocks.values() for part in block.operations[1:]}

    def inputs(self) -> dict[str, Value]:
        """Those that have a token axis. Raises `NotIndependent`."""
        found = {}
        for name, value in required_inputs(self.graph).items():
            if symbols(self.axis) & symbols(*value.shape):
                fits = value is self.mask or value.shape[1] == self.axis
                if not fits or symbols(self.axis) & symbols(*value.shape[2:]):
                    raise NotIndependent(
                        f"the input '{name}' has its tokens on an axis other than 1"
                    )
                found[name] = value
        return found

    def outputs(self) -> dict[str, int]:
        """The axis of tokens in each output that has one. Raises `NotIndependent`."""
        self.run()
        found = {port.name or "": self.token_axis(port) for port in self.graph.model.graph.outputs}
        if not self.uses_mask:
            raise NotIndependent(
                "no attention or pooling uses a mask with one entry for each token"
            )
        return {name: number for name, number in found.items() if number is not None}

    def step(self, operation: Operation) -> None:
        if block := self.blocks.get(operation):
            self.attend(block)
        elif operation in self.interior:
            raise NotIndependent(f"the result of {describe(operation)} is needed outside attention")
        elif not self._pools(operation):
            super().step(operation)

    def stride_in(self, value: Value, reader: Operation | None) -> Extent | None:
        root_stride = self.strides.get(value.root)
        if root_stride is not None and not symbols(self.axis) & symbols(value.size):
            for position in self.fixed_positions:
                at = position + self.axis * (position < 0)
                if strides.stays_at(value.layout, self.axis, root_stride, at):
                    self.fixed_reads.add(position)
                    return None
        return super().stride_in(value, reader)

    def token_axis(self, output: ir.Value) -> int | None:
        value = self.graph.values[output]
        self.require_unmixed(value)
        stride = self.stride_in(value, None)
        if stride is None and self.is_invariant(labelled(value), None):
            return None
        for number, extent in enumerate(value.shape):
            if (extent, strides.dense_stride(value.shape, number)) == (self.axis, stride):
                return number
        raise NotIndependent(f"the output '{output.name}' has no separate axis for the tokens")

    def _pools(self, operation: Operation) -> bool:
        """Whether it is a sum or a maximum over tokens, to which the hidden ones add nothing."""
        if operation.kind not in ("sum_over", "max_over"):
            return False
        (x,), axes = operation.inputs, operation.attributes["axes"]
        stride = self.stride_in(x, operation)
        if stride is None or all(x.shape[number] != self.axis for number in axes):
            return False
        evaluator = MaskEvaluator(self.mask, stride, 0, past=self.past, evaluated=self.masked)
        padding = evaluator.number(x)
        if padding is None or not (
            padding == 0 if operation.kind == "sum_over" else padding <= self.hidden
        ):
            return False
        self.uses_mask = True
        return True

    def attend(self, block: Block) -> None:
        raise NotIndependent(f"{describe_attention(block)} mixes values across the tokens")

    def hidden_score(self, block: Block, *, at_ends: bool = False) -> float:
        """What the masks make of a score of 0 at a hidden key. Raises `NotIndependent`."""
        evaluator = MaskEvaluator(self.mask, 1, 0, at_ends=at_ends, evaluated=self.masked)
        lowest = 0.0
        for mask in block.masks:
            if isinstance(mask, Visibility) and mask.replaces:
                lowest = max(lowest, mask.fill) if mask.fill <= HIDDEN else 0
            lowest = min(lowest, evaluator.score(mask) or 0)
        if lowest > HIDDEN or block.k.shape[1] != self.mask.shape[1]:
            raise NotIndependent(
                f"no mask hides padding from {describe_attention(block)} at every position in a row"
            )
        self.uses_mask = True
        return lowest

    def shows_real_key(self, block: Block, *, own_key: bool, at_ends: bool = False) -> bool:
        """Whether each query sees its own key, or else any key, where that is a real token."""
        evaluator = MaskEvaluator(self.mask, 1, 1, learned=0, at_ends=at_ends)
        scores = (evaluator.score(mask, own_key=own_key) for mask in block.masks)
        return all(score is not None and score > HIDDEN / 10 for score in scores)


def describe_attention(block: Block) -> str:
    return f"the attention at {describe(block.operations[0])}"


def mask_tensors(block: Block) -> list[Value]:
    """The graph's own tensors that a block's masks read, as (batch, queries, keys)."""
    return [origin(value) for value in block.mask_values]


def causal_offsets(block: Block) -> list[Extent]:
    offsets = (mask.causal_offset for mask in block.masks if isinstance(mask, Visibility))
    return [offset for offset in offsets if offset is not None]


def has_own_cache(block: Block) -> bool:
    """Of the standard operator, whose block holds keys that no operation of the graph makes."""
    given = block.operations[0].attributes.get("operands", {})
    return given.get(4) is not None

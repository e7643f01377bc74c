"""Shows that the tokens which a mask hides do not reach the others."""

from collections.abc import Mapping
from typing import ClassVar

import onnx_ir as ir

from fuseline_kernels.extents import Extent, symbols
from fuseline_kernels.problems.attention import DEAD_SCORE
from fuseline_planner.engines.attention.block import Block
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.masks import Visibility
from fuseline_planner.graph.values import Operation, Value
from fuseline_planner.independence import strides
from fuseline_planner.independence.axis_maps import AxisMap, Labelled, axis_map, labelled
from fuseline_planner.independence.mask_values import HIDDEN, MaskEvaluator, origin
from fuseline_planner.independence.rows import RowTracker, required_inputs
from fuseline_planner.independence.tracking import (
    AxisTracker,
    NotIndependent,
    TrackedAxis,
    describe,
)


class TokenTracker(AxisTracker):
    """Besides what works token by token, it accepts masked attention and masked pooling."""

    noun = "the tokens"
    outermost = False
    may_count = True
    hidden: ClassVar[float]  # a mask that leaves more of a score does not hide it
    fixed_positions: ClassVar[tuple[int, ...]]  # that may be read whatever the mask says

    def __init__(self, rows: RowTracker, mask: Value, blocks: Mapping[Operation, Block]) -> None:
        super().__init__(rows.graph, mask.shape[1], {})
        self.rows, self.mask, self._blocks = rows, mask, blocks
        self.fixed_reads: set[int] = set()
        self.uses_mask = False
        self.masked: set[Value] = set()  # roots whose values at hidden tokens are what hides them
        self._interior = {part for block in blocks.values() for part in block.operations[1:]}

    def inputs(self) -> dict[str, Value]:
        """Those that have a token axis. Raises `NotIndependent`."""
        found = {}
        for name, value in required_inputs(self.graph).items():
            if symbols(self.axis) & symbols(*value.shape):
                if value.shape[1] != self.axis or symbols(self.axis) & symbols(*value.shape[2:]):
                    raise NotIndependent(
                        f"the input '{name}' has tokens on another axis than 1, as a cache does"
                    )
                found[name] = value
        return found

    def outputs(self) -> dict[str, int]:
        """The axis of tokens in each output that has one. Raises `NotIndependent`."""
        self.run()
        found = {port.name or "": self._token_axis(port) for port in self.graph.model.graph.outputs}
        if not self.uses_mask:
            raise NotIndependent(
                "no input is a mask with just one entry for each token that is computed"
            )
        return {name: number for name, number in found.items() if number is not None}

    def step(self, operation: Operation) -> None:
        if block := self._blocks.get(operation):
            self._attend(block)
        elif operation in self._interior:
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

    def _token_axis(self, output: ir.Value) -> int | None:
        value = self.graph.values[output]
        self.require_unmixed(value)
        stride = self.stride_in(value, None)
        if stride is None and self.is_invariant(labelled(value), None):
            return None
        for number, extent in enumerate(value.shape):
            if (extent, strides.dense_stride(value.shape, number)) == (self.axis, stride):
                return number
        raise NotIndependent(f"the output '{output.name}' has no axis of tokens alone")

    def _pools(self, operation: Operation) -> bool:
        """Whether it is a sum or a maximum over tokens, to which the hidden ones add nothing."""
        if operation.kind not in ("sum_over", "max_over"):
            return False
        (x,), axes = operation.inputs, operation.attributes["axes"]
        stride = self.stride_in(x, operation)
        if stride is None or all(x.shape[number] != self.axis for number in axes):
            return False
        padding = MaskEvaluator(self.mask, stride, 0, evaluated=self.masked).number(x)
        if padding is None or not (
            padding == 0 if operation.kind == "sum_over" else padding <= self.hidden
        ):
            return False
        self.uses_mask = True
        return True

    def _attend(self, block: Block) -> None:
        operation = block.operations[0]
        given = (mask.keep if isinstance(mask, Visibility) else mask for mask in block.masks)
        masks = [*filter(self.is_touched, map(origin, filter(None, given)))]
        if not (masks or any(map(self.is_touched, (block.q, block.k, block.v)))):
            return
        offsets = {mask.causal_offset for mask in block.masks if isinstance(mask, Visibility)}
        if _has_cache(block) or not offsets <= {None, 0}:
            raise NotIndependent(f"the attention at {describe(operation)} has a key-value cache")
        others = [labelled(block.k), labelled(block.v), *(labelled(m, [None, "q"]) for m in masks)]
        if self.is_touched(block.k) or self.is_touched(block.v):
            by_key = [labelled(value, [None, "k"]) for value in (block.k, block.v)]
            by_key += [self._by_key(mask, operation) for mask in masks]
            if self.common_axis(AxisMap(by_key, by_key), operation) != TrackedAxis("k", 1):
                raise NotIndependent(
                    f"the keys of the attention at {describe(operation)} are not the tokens"
                )
            self._require_hiding(block)
            others = []
        queries, out = (labelled(value, [None, "q"]) for value in (block.q, block.out))
        self.propagate(AxisMap([queries, *others], [out]), operation)

    def _by_key(self, mask: Value, operation: Operation) -> Labelled:
        batch, queries, keys = mask.layout.axes
        if any(factor.stride != 0 for factor in queries):
            self.require_unmixed(mask)
            raise NotIndependent(
                f"a mask of the attention at {describe(operation)} varies with the query"
            )
        return labelled(mask.restrided(Layout((batch, keys), mask.layout.offset)), [None, "k"])

    def _require_hiding(self, block: Block) -> None:
        """Hidden keys weigh nothing, because each query that matters sees another key."""
        where = f"the attention at {describe(block.operations[0])}"
        hidden = False
        for mask in block.masks:
            score = MaskEvaluator(self.mask, 1, 0, evaluated=self.masked).score(mask)
            if isinstance(mask, Visibility) and mask.replaces and not mask.fill <= self.hidden:
                hidden = False
            hidden |= score is not None and score <= self.hidden
        if not hidden or block.k.shape[1] != self.axis:
            raise NotIndependent(f"no mask hides padding from {where}")
        for mask in block.masks:
            own_key = block.q.shape[1] == self.axis
            score = MaskEvaluator(self.mask, 1, 1, learned=0).score(mask, own_key=own_key)
            is_causal = isinstance(mask, Visibility) and mask.causal_offset is not None
            if score is None or score <= HIDDEN / 10 or (is_causal and not own_key):
                raise NotIndependent(f"a mask of {where} may hide every key from a real token")
        self.uses_mask = True


def _has_cache(block: Block) -> bool:
    """Of the standard operator, whose block holds keys that no operation of the graph makes."""
    given = block.operations[0].attributes.get("operands", {})
    return given.get(4) is not None


class AppendedPadding(TokenTracker):
    """What it tracks stays the same when hidden tokens are appended."""

    hidden = DEAD_SCORE  # no one asked for this, so it must be exact
    fixed_positions = (0,)

    def run(self) -> None:
        self.strides = {
            value: strides.dense_stride(value.shape, 1) for value in self.inputs().values()
        }
        super().run()


class SkippedPadding(TokenTracker):
    """What it tracks may hold anything at hidden tokens. All else is computed as in the source.

    So the embeddings, the positions and the masks may depend on the tokens in any way.
    """

    hidden = HIDDEN
    fixed_positions = (0, -1)

    def step(self, operation: Operation) -> None:
        if self._may_start(operation) and (axes_map := axis_map(self.graph, operation)):
            self.propagate(axes_map, operation)
        else:
            super().step(operation)

    def is_touched(self, value: Value) -> bool:
        return value.root in self.strides or value.root in self.mixed

    def is_invariant(self, operand: Labelled, tracked: TrackedAxis | None) -> bool:
        return True

    def _may_start(self, operation: Operation) -> bool:
        """SkippedPadding starts at norms and at products with weights."""
        has_weights = operation.kind == "matmul" and operation.inputs[1].root.load is not None
        if not (has_weights or operation.kind == "norm") or operation in self._interior:
            return False
        result = operation.result
        return result.from_data and result in self.rows.strides and operation not in self._blocks

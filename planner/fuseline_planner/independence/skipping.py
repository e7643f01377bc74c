"""Shows that the work on the tokens which a mask hides may be left out."""

from fuseline_kernels.extents import symbol_name
from fuseline_planner.engines.attention.block import Block
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.values import Operation, Value
from fuseline_planner.independence.axis_maps import AxisMap, Labelled, axis_map, labelled
from fuseline_planner.independence.mask_values import HIDDEN
from fuseline_planner.independence.tokens import (
    TokenTracker,
    causal_offsets,
    describe_attention,
    has_own_cache,
    mask_tensors,
)
from fuseline_planner.independence.tracking import NotIndependent, TrackedAxis


class SkippedPadding(TokenTracker):
    """Tracked tensors may hold anything at masked tokens. Others are computed as in the source.

    So the embeddings, the positions and the masks may depend on the tokens in any way.
    """

    hidden = HIDDEN
    fixed_positions = (0, -1)

    def inputs(self) -> dict[str, Value]:
        if not symbol_name(self.axis):
            raise NotIndependent("the mask also covers the tokens in a key-value cache")
        return super().inputs()

    def step(self, operation: Operation) -> None:
        if self._may_start(operation) and (axes_map := axis_map(self.graph, operation)):
            self.propagate(axes_map, operation)
        else:
            super().step(operation)

    def is_touched(self, value: Value) -> bool:
        return value.root in self.strides or value.root in self.mixed

    def is_invariant(self, operand: Labelled, tracked: TrackedAxis | None) -> bool:
        return True

    def attend(self, block: Block) -> None:
        operation, where = block.operations[0], describe_attention(block)
        masks = [*filter(self.is_touched, mask_tensors(block))]
        if not (masks or any(map(self.is_touched, (block.q, block.k, block.v)))):
            return
        offsets = causal_offsets(block)
        if has_own_cache(block) or any(offset != 0 for offset in offsets):
            raise NotIndependent(f"{where} has a key-value cache")
        others = [labelled(block.k), labelled(block.v), *(labelled(m, [None, "q"]) for m in masks)]
        if self.is_touched(block.k) or self.is_touched(block.v):
            by_key = [labelled(value, [None, "k"]) for value in (block.k, block.v)]
            by_key += [self._by_key(mask, where) for mask in masks]
            if self.common_axis(AxisMap(by_key, by_key), operation) != TrackedAxis("k", 1):
                raise NotIndependent(f"{where} does not have one key for each token")
            # Hidden keys weigh nothing, because each query that matters sees another key.
            self.hidden_score(block)
            own_key = block.q.shape[1] == self.axis
            if not self.shows_real_key(block, own_key=own_key) or (offsets and not own_key):
                raise NotIndependent(f"a mask of {where} may hide every key from a real token")
            others = []
        queries, out = (labelled(value, [None, "q"]) for value in (block.q, block.out))
        self.propagate(AxisMap([queries, *others], [out]), operation)

    def _by_key(self, mask: Value, where: str) -> Labelled:
        batch, queries, keys = mask.layout.axes
        if any(factor.stride != 0 for factor in queries):
            self.require_unmixed(mask)
            raise NotIndependent(f"a mask of {where} varies with the query")
        return labelled(mask.restrided(Layout((batch, keys), mask.layout.offset)), [None, "k"])

    def _may_start(self, operation: Operation) -> bool:
        """Skipping starts at norms and at products with weights."""
        has_weights = operation.kind == "matmul" and operation.inputs[1].root.load is not None
        if not (has_weights or operation.kind == "norm") or operation in self.interior:
            return False
        result = operation.result
        return result.from_data and result in self.rows.strides and operation not in self.blocks

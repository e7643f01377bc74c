"""Shows that no answer changes when hidden tokens are appended to a request.

The request's mask holds only 0 and 1, and each of its rows starts with 1.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from fuseline_kernels.extents import Extent, never_negative, substitute, symbol, symbols
from fuseline_kernels.problems.attention import DEAD_SCORE
from fuseline_planner.engines.attention.block import Block
from fuseline_planner.graph.layout import Layout
from fuseline_planner.graph.masks import Visibility
from fuseline_planner.graph.values import Operation, Value
from fuseline_planner.independence import strides
from fuseline_planner.independence.axis_maps import AxisMap, is_pointwise, labelled
from fuseline_planner.independence.magnitudes import largest_element, largest_score
from fuseline_planner.independence.mask_values import MaskEvaluator
from fuseline_planner.independence.rows import RowTracker, required_inputs
from fuseline_planner.independence.tokens import (
    TokenTracker,
    causal_offsets,
    describe_attention,
    has_own_cache,
    mask_tensors,
)
from fuseline_planner.independence.tracking import (
    NotIndependent,
    addresses,
    contents,
    describe,
    spelled,
)

_UNDERFLOW = 104  # exp(-104) is 0 in fp32
_LARGE_SCORE = 1e3  # added to a fill, it must not overflow


class _CachedKeys(TokenTracker):
    """Tracks the axis of the mask, where that is a cache's tokens followed by the new ones."""

    hidden = DEAD_SCORE
    fixed_positions = ()


class AppendedPadding(TokenTracker):
    """Padding leaves tracked tensors unchanged at real tokens, and other tensors everywhere."""

    hidden = DEAD_SCORE  # the client did not ask for padding, so it must change nothing
    fixed_positions = (0,)

    def __init__(self, rows: RowTracker, mask: Value, blocks: Mapping[Operation, Block]) -> None:
        super().__init__(rows, mask, blocks)
        self.full_masks_only = False  # the answer at a masked token may change
        self._stable: set[tuple[Value, Layout]] = set()  # views that `_check_mask` has passed
        self._keys: TokenTracker = self
        if len(self.varying) > 1:
            self.axis = self._new_tokens()
            self.varying = symbols(self.axis)
            self._keys = _CachedKeys(rows, mask, {})
            self._keys.mixed, self._keys.varying = self.mixed, self.varying
        self.past = mask.shape[1] - self.axis

    def past_port(self) -> tuple[str, int] | None:
        """An input and its axis that give the length of the cache. Raises `NotIndependent`."""
        if self._keys is self:
            return None
        for name, value in required_inputs(self.graph).items():
            if self.past in value.shape:
                return name, value.shape.index(self.past)
        raise NotIndependent("the mask is not as long as the cache and the new tokens together")

    def run(self) -> None:
        self._check_assumptions()
        for value in self.inputs().values():
            tracker = self._keys if value is self.mask else self
            tracker.strides[value] = strides.dense_stride(value.shape, 1)
        super().run()

    def token_axis(self, output: ir.Value) -> int | None:
        if self._is_cached(self.graph.values[output]):
            return self._keys.token_axis(output)
        return super().token_axis(output)

    def step(self, operation: Operation) -> None:
        if operation in self.blocks or operation in self.interior:
            super().step(operation)
        elif self._casts_new_tokens_of_mask(operation):
            self.strides[operation.result] = 1
        elif any(map(self._is_cached, operation.inputs)):
            if any(operand.root in self.strides for operand in operation.inputs):
                raise NotIndependent(f"{describe(operation)} mixes values across the tokens")
            self._keys.step(operation)
        elif not (self._extends_cache(operation) or self._sums_earlier_tokens(operation)):
            super().step(operation)

    def attend(self, block: Block) -> None:
        operation, where = block.operations[0], describe_attention(block)
        masks = [*filter(self.is_touched, mask_tensors(block))]
        if not (masks or any(map(self.is_touched, (block.q, block.k, block.v)))):
            return
        if self.varying & symbols(*causal_offsets(block)):
            raise NotIndependent(f"the causal mask of {where} shifts with the number of tokens")
        for mask in masks:
            self._check_mask(mask, where)
        presents = self._own_cache(block) if has_own_cache(block) else []
        others = [labelled(block.k), labelled(block.v)]
        if self.is_touched(block.k) or self.is_touched(block.v):
            for value in (block.k, block.v):
                self.require_unmixed(value)
                if not _runs_along(self._keys, value, 1, operation):
                    raise NotIndependent(f"no mask hides padding from {where}")
            self._require_hiding(block)
            others = []
        queries, out = (labelled(value, [None, "q"]) for value in (block.q, block.out))
        self.propagate(AxisMap([queries, *others], [out]), operation)
        for present in presents:
            self._track_cache(present, 2)

    def _new_tokens(self) -> Extent:
        """Of the symbols in the mask's length, the one that is the length of the token ids."""
        inputs = sorted(required_inputs(self.graph).values(), key=lambda value: len(value.shape))
        for length in (value.shape[1] for value in inputs if len(value.shape) > 1):
            named = symbols(length)
            if len(named) == 1 and length == symbol(*named) and named <= self.varying:
                return length
        raise NotIndependent("the mask is not as long as the cache and the new tokens together")

    def _check_assumptions(self) -> None:
        """Padding must not make a request that breaks the plan's assumptions meet them."""
        if self.varying & symbols(self.past):
            raise NotIndependent("the mask does not have one entry for each token")
        longer = {name: symbol(name) + 1 for name in self.varying}
        for guard in self.graph.assumptions:
            slack = guard.right - guard.left
            if not self.varying & symbols(slack):
                continue
            after = substitute(slack, longer)
            if guard.relation == "==" or not (
                never_negative(slack - after) or never_negative(after)
            ):
                raise NotIndependent(f"the model takes only some lengths{spelled(guard)}")

    # The key-value cache

    def _is_cached(self, value: Value) -> bool:
        return self._keys is not self and value.root in self._keys.strides

    def _casts_new_tokens_of_mask(self, operation: Operation) -> bool:
        """As pooling does, to leave out the entries of the past."""
        if (
            self._keys is self
            or operation.kind != "cast"
            or operation.inputs[0].root is not self.mask
        ):
            return False
        rows, length = self.mask.shape
        return operation.inputs[0].layout == Layout.of((rows, self.axis), [length, 1], self.past)

    def _is_appended(self, parts: Sequence[Value], axis: int, operation: Operation) -> bool:
        """Whether the last part holds the new tokens along that axis, and the rest the past."""
        *past, new = parts
        if self._keys is self or any(map(self.is_touched, past)):
            return False
        self.require_unmixed(new)
        return _runs_along(self, new, axis, operation)

    def _track_cache(self, root: Value, axis: int) -> bool:
        others = (*root.shape[:axis], *root.shape[axis + 1 :])
        if root.shape[axis : axis + 1] != (self._keys.axis,) or self.varying & symbols(*others):
            return False
        self._keys.strides[root] = strides.dense_stride(root.shape, axis)
        self.mixed.pop(root, None)
        return True

    def _extends_cache(self, operation: Operation) -> bool:
        if operation.kind != "concat":
            return False
        axis = operation.attributes["axis"]
        appended = self._is_appended(operation.inputs, axis, operation)
        return appended and self._track_cache(operation.result, axis)

    def _own_cache(self, block: Block) -> Sequence[Value]:
        """Tracks the keys and values that the standard operator joins, and gives its outputs."""
        operation = block.operations[0]
        given: dict[int, Value] = operation.attributes["operands"]
        for position, joined in ((1, block.k), (2, block.v)):
            past, new = given.get(position + 3), given[position]
            if past and self._is_appended([past, new], len(new.shape) - 2, operation):
                self._track_cache(joined.root, 2)
        return operation.outputs[1:3]

    def _sums_earlier_tokens(self, operation: Operation) -> bool:
        """A running sum, by which some models number their tokens."""
        node = operation.nodes[0]
        if node.op_type != "CumSum" or node.domain or node.attributes.get_int("reverse"):
            return False
        x, axis = operation.inputs
        if axis.scalar is None or not x.shape or operation.result.shape != x.shape:
            return False
        if not _runs_along(self, x, number := int(axis.scalar) % len(x.shape), operation):
            return False
        self.strides[operation.result] = strides.dense_stride(x.shape, number)
        return True

    # Attention's masks

    def _check_mask(self, mask: Value, where: str) -> None:
        """Each element, of (batch, queries, keys), must depend on its own query and key alone."""
        pending = [mask]
        while pending:
            value = pending.pop()
            if (value.root, value.layout) in self._stable:
                continue
            if value.root in self.mixed and (sources := _sources(value)):
                pending += sources
            elif not self._is_stable(value):
                self._stable.clear()
                self.require_unmixed(value)
                raise NotIndependent(f"a mask of {where} depends on the number of tokens")
            self._stable.add((value.root, value.layout))

    def _is_stable(self, value: Value) -> bool:
        if value.root in self.mixed:
            return False
        layout, trackers = addresses(value), {1: self, 2: self._keys}
        if value.root in self.strides or self._is_cached(value):
            for number, tracker in trackers.items():
                if all(factor.stride == 0 for factor in layout.axes[3 - number]):
                    line = Layout((layout.axes[0], layout.axes[number]), layout.offset)
                    if _runs_along(tracker, value.restrided(line), 1, None):
                        return True
            return False
        fixed: list[Extent] = [layout.offset]
        for number, axis in enumerate(layout.axes):
            grows = number > 0 and len(axis) == 1 and axis[0].extent == trackers[number].axis
            fixed += [axis[0].stride] if grows else [n for factor in axis for n in factor]
        return not self.varying & (symbols(*fixed) | contents(value))

    def _require_hiding(self, block: Block) -> None:
        """Appended keys weigh nothing, because each query sees a real key with a higher score."""
        where, offsets = describe_attention(block), causal_offsets(block)
        hidden = self.hidden_score(block, at_ends=True)
        sees_first = self.shows_real_key(block, own_key=False, at_ends=True)
        own_key = not (sees_first and all(map(never_negative, offsets)))
        if own_key:
            # As under a sliding window. A masked query may see no key, and then weighs all alike.
            reaches = all(never_negative(offset - self.past) for offset in offsets)
            is_self_attention = block.q.shape[1] == self.axis
            if not (is_self_attention and reaches and self.shows_real_key(block, own_key=True)):
                raise NotIndependent(f"a mask of {where} may hide every key from a real token")
            if not (block.zeroes_nan or self._is_finite_at_padding(block)):
                raise NotIndependent(
                    f"{where} may give NaN at padding, which would spread to real tokens"
                )
            self.full_masks_only = True
        if hidden > DEAD_SCORE and not self._score_range(block, own_key) + _UNDERFLOW < -hidden:
            raise NotIndependent(
                f"the mask of {where} lowers a score only by {-hidden:g}, and scores may differ"
                " by more"
            )

    def _is_finite_at_padding(self, block: Block) -> bool:
        evaluator = MaskEvaluator(self.mask, 1, 0, learned=0)
        scores = [evaluator.score(mask, own_key=True) for mask in block.masks]
        total = sum(-np.inf if score is None else score for score in scores) - _LARGE_SCORE
        with np.errstate(all="ignore"):
            return bool(np.isfinite(np.array(total).astype(block.q.dtype)))

    def _score_range(self, block: Block, own_key: bool) -> float:
        """By how much a padded key's score may exceed a real key's, but for what hides it."""
        evaluator, bound = MaskEvaluator(self.mask, 1, 1, at_ends=not own_key), largest_score(block)
        for mask in block.masks:
            if not isinstance(mask, Visibility):
                number = evaluator.score(mask, own_key=own_key)
                knows_both = None not in (number, MaskEvaluator(self.mask, 1, 0).score(mask))
                bound += abs(number or 0) if knows_both else largest_element(mask)
        return 2 * bound


def _runs_along(tracker: TokenTracker, value: Value, axis: int, reader: Operation | None) -> bool:
    """Whether that axis of the value is the one that is tracked, and nothing else."""
    if value.root not in tracker.strides or value.shape[axis] != tracker.axis:
        return False
    return tracker.stride_in(value, reader) == strides.dense_stride(value.shape, axis)


def _sources(value: Value) -> list[Value] | None:
    """What each element of a view is computed from, seen through that view."""
    operation = value.root.producer
    if operation is None:
        return None
    operands: Sequence[Value | None] = operation.inputs
    if operation.kind == "gather" and operation.attributes["axis"] == 0:
        # A bias from a table: the row is chosen by an index, and the column by the position.
        (table, indices), shape = operation.inputs, operation.result.shape
        if not table.is_constant:
            return None
        rows = indices.reshaped((*indices.shape, *[1] * (len(table.shape) - 1)))
        columns = table.restrided(Layout(table.layout.axes[1:], table.layout.offset))
        operands = [rows and rows.broadcast(shape), columns.broadcast(shape)]
    elif not is_pointwise(operation):
        return None
    seen = [x and x.shape == value.root.shape and value.rebased(x) for x in operands]
    return [operand for operand in seen if operand] if all(seen) else None

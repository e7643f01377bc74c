"""Flash attention: one block for each tile of rows of each head, and for each split of its keys.

Query heads that share their keys count as one head, whose *rows* are the queries of them all.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from fuseline_kernels.cuda.calls import (
    Address,
    Count,
    Descriptor,
    Real,
    TritonArgument,
    TritonCall,
    count,
    offset,
)
from fuseline_kernels.cuda.templates.axes import Axes
from fuseline_kernels.cuda.templates.masks import is_dense, masking, tensor_of
from fuseline_kernels.cuda.templates.rounding import grid_argument
from fuseline_kernels.cuda.templates.template import (
    FP32,
    Config,
    KernelTemplate,
    Schedule,
    power_of_two,
    require_at_most,
    require_dense_rows,
    retyped,
)
from fuseline_kernels.extents import Extent, ceil_div, floor_div, maximum, minimum, product
from fuseline_kernels.problems.attention import Attention, Hide
from fuseline_kernels.tensors import View

_WIDEST_HEAD = 256
_ABSORBING = -1e30  # a fill this low swallows any score, however the score is scaled
_FEW_ROWS, _SOME_ROWS = 16, 64
_LEAST_SPLIT_KEYS = 256  # fewer save less than the second launch costs
_MOST_SPLITS = 32
_SPARE_BYTES = 4096  # shared memory beside the tiles

# (block_m, block_n, warps) by arithmetic and padded head size: what compiles without spills.
# A tile has fewer keys than threads, or Triton moves all its scores to the padding mask's layout.
_TILES = {
    ("half", 64): ((64, 64, 4), (128, 64, 8), (32, 64, 4), (16, 64, 4)),
    ("half", 128): ((128, 64, 8), (64, 32, 4), (32, 32, 4), (16, 64, 4)),
    ("half", 256): ((64, 32, 8), (32, 32, 8), (16, 32, 8)),
    ("tf32", 64): ((64, 32, 4), (128, 32, 8), (32, 32, 4), (16, 32, 4)),
    ("tf32", 128): ((64, 16, 8), (32, 32, 4), (16, 16, 4)),
    ("tf32", 256): ((16, 16, 4),),
    ("exact", 64): ((32, 32, 4), (16, 32, 4)),
    ("exact", 128): ((32, 16, 4), (16, 16, 8)),
    ("exact", 256): ((32, 16, 8), (16, 16, 8)),
}
# On sm_90 these come first. They fit because TMA needs no registers for addresses.
_WIDE_TILES = {
    ("half", 64): ((128, 128, 8),),
    ("half", 128): ((128, 128, 8), (64, 64, 4)),
    ("half", 256): ((128, 32, 8),),
    ("tf32", 64): ((128, 64, 8),),
    ("tf32", 128): ((128, 32, 8),),
}


class AttentionTemplate(KernelTemplate[Attention]):
    row_limits = (_FEW_ROWS, _SOME_ROWS)

    def declare(self) -> None:
        problem = self.problem
        widest = max(problem.head_size, problem.value_size)
        require_at_most(widest, _WIDEST_HEAD, "values in a head")
        require_dense_rows(problem.head_size, Q=problem.q, K=problem.k)
        require_dense_rows(problem.value_size, V=problem.v, output=problem.out)
        slots = problem.q.slot, problem.k.slot, problem.v.slot
        self.dtype = self.working_type(*slots)
        self.inputs = retyped(self.inputs, self.dtype, *slots)
        self.outputs = retyped(self.outputs, self.dtype)
        self.head_block = max(power_of_two(problem.head_size), 16)
        self.value_block = max(power_of_two(problem.value_size), 16)
        self.mask_views = [view for view in map(tensor_of, problem.masks) if view]

        self.group_axis, self.group = self._group()
        batch = [1 if axis == self.group_axis else size for axis, size in enumerate(problem.batch)]
        self.heads, queries = product(batch), problem.queries
        if packed := problem.sequences:
            self.heads, queries = self.heads * packed.count, packed.longest
            batch.insert(0, problem.queries)
        views = (problem.q, problem.k, problem.v, problem.out, *self.mask_views)
        self.axes = Axes(tuple(batch), [*map(self._from_any_token, views)])
        self.head_rows = queries * self.group
        # A tile should have no more rows than a head has, nor than a multiprocessor's share.
        share = ceil_div(self.heads * self.head_rows, self.limits.multiprocessors)
        self.rows = minimum(self.head_rows, share)

    def _group(self) -> tuple[int | None, int]:
        """A batch axis along which only the queries differ, and its length."""
        shared = (self.problem.k, self.problem.v, *self.mask_views)
        for axis, size in reversed(list(enumerate(self.problem.batch))):
            if isinstance(size, int) and size > 1 and all(v.strides[axis] == 0 for v in shared):
                return axis, size
        return None, 1

    def _from_any_token(self, view: View) -> View:
        """Packed sequences get one more batch axis, outermost, along which they start."""
        if self.problem.sequences is None:
            return view
        by_row, by_column = view.strides[-2:]
        step = by_row + by_column if view in self.mask_views else by_row
        return replace(view, strides=(step, *view.strides))

    def _shared_bytes(self, block_m: int, block_n: int, stages: int) -> int:
        """An upper bound: Q, the weights on their way to the second product, and the pipeline."""
        stage = block_n * (self.head_block + self.value_block) * self.dtype.itemsize
        for view in self.mask_views:
            rows = block_m if is_dense(view) else 1
            stage += rows * block_n * self.inputs[view.slot].dtype.itemsize
        # A warpgroup's product of halves takes the weights from registers.
        in_registers = self.limits.capability == 90 and self.dtype != FP32 and block_m > 64
        row = self.head_block * self.dtype.itemsize + (0 if in_registers else 4 * block_n)
        return block_m * row + stages * stage + _SPARE_BYTES

    def _suits_tma(self) -> bool:
        """Whether TMA can load K and V. A packed sequence's tile could read NaN from the next."""
        problem = self.problem
        if not self.limits.has_tma or problem.sequences or len(self.axes.shape) > 2:
            return False
        operands = (problem.k, problem.head_size), (problem.v, problem.value_size)
        return all(self._descriptor(view, width, 1).encodable for view, width in operands)

    def configs(self, rows: int | None) -> list[Config]:
        arithmetic = self.arithmetic(self.dtype)
        kind = arithmetic, max(self.head_block, self.value_block, 64)
        tma = arithmetic != "exact" and self._suits_tma()
        wide = _WIDE_TILES.get(kind, ()) if tma and self.limits.capability == 90 else ()
        configs = []
        for tile in (*wide, *_TILES[kind]):
            block_m, block_n, warps = tile
            for stages in (3, 2) if tile in wide else (3, 2, 1):
                if self._shared_bytes(block_m, block_n, stages) <= self.limits.shared_bytes:
                    shape = {"block_m": block_m, "block_n": block_n}
                    configs.append(shape | {"warps": warps, "stages": stages, "tma": int(tma)})
                    break
        # The tallest tiles that the bucket allows, and those of half their height.
        if rows is not None and rows <= _SOME_ROWS:
            most = _FEW_ROWS if rows <= _FEW_ROWS else _SOME_ROWS
            configs = [each for each in configs if each["block_m"] <= most]
        tallest = max((each["block_m"] for each in configs), default=0)
        return [each for each in configs if 2 * each["block_m"] >= tallest]

    def _splits(self, config: Config, blocks: Extent) -> Extent:
        """Among how many blocks each head's keys are split, to give a multiprocessor two.

        Where the keys are the queries, as in an encoder, few rows mean few keys. To round a
        probability, a block needs the sum over all keys.
        """
        problem = self.problem
        if problem.probability_grid:
            return 1
        if config["block_m"] > _FEW_ROWS or problem.keys == problem.queries or problem.sequences:
            return 1
        spare = floor_div(2 * self.limits.multiprocessors, maximum(blocks, 1))
        useful = minimum(floor_div(problem.keys, _LEAST_SPLIT_KEYS), _MOST_SPLITS)
        return maximum(minimum(spare, useful), 1)

    def _located(self, view: View, data: Address | None = None) -> dict[str, TritonArgument]:
        return {
            "data": data or self.input(view.slot, view.offset),
            "batch": self.axes.strides(self._from_any_token(view)),
        }

    def _matrix(
        self, view: View, width: int, data: Address | None = None
    ) -> dict[str, TritonArgument]:
        return self._located(view, data) | {
            "row": offset(view.strides[-2]),
            "member": 0 if self.group_axis is None else offset(view.strides[self.group_axis]),
            "WIDTH": width,
        }

    def _descriptor(self, view: View, width: int, block_n: int) -> Descriptor:
        """Its axes are (batch, heads, keys, width), so no tile reaches into another head's keys."""
        padding, by_key = 2 - len(self.axes.shape), view.strides[-2]
        return Descriptor(
            self.input(view.slot, view.offset),
            (*[1] * padding, *self.axes.shape, self.problem.keys, width),
            (*[by_key] * padding, *self.axes.steps(view), by_key, 1),
            (1, 1, block_n, max(power_of_two(width), 16)),
            rounds=self.arithmetic(self.dtype) == "tf32",
        )

    def _keys(self, view: View, width: int, config: Config) -> TritonArgument:
        """The kernel's argument for K or for V."""
        if not config["tma"]:
            return self._matrix(view, width) | {"TMA": False}
        descriptor = self._descriptor(view, width, config["block_n"])
        return {"data": descriptor, "heads": count(descriptor.shape[1]), "TMA": True}

    def _sequences(self) -> TritonArgument:
        if self.problem.sequences is None:
            return None
        return {
            "starts": self.input(self.problem.sequences.slot),
            "heads": Count(floor_div(product(self.problem.batch), self.group)),
            "span": Count(product(self.axes.shape)),  # unused, but so its range is guarded
        }

    def _softmax(self) -> TritonArgument:
        # The kernel uses exp2. Folding log2(e) into the scale is free, but it happens before the
        # masks, so it is done only if every mask value is low enough to swallow any score.
        problem = self.problem
        early = all(isinstance(mask, Hide) and mask.fill <= _ABSORBING for mask in problem.masks)
        return {
            "scale": Real(problem.scale * (math.log2(math.e) if early else 1)),
            "score_grid": grid_argument(problem.score_grid) if problem.score_grid else None,
            "probability_grid": (
                grid_argument(problem.probability_grid) if problem.probability_grid else None
            ),
            "TO_BASE_2": 1.0 if early else math.log2(math.e),
            "ZEROES_NAN": problem.zeroes_nan,
        }

    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]:
        problem, arithmetic = self.problem, self.arithmetic(self.dtype)
        blocks = self.heads * ceil_div(self.head_rows, config["block_m"])
        splits = self._splits(config, blocks)
        partials: TritonArgument = None
        if splits != 1:
            parts = 2 * self.limits.multiprocessors * config["block_m"]
            partials = {
                "tops": schedule.allocate(FP32, parts),
                "weights": schedule.allocate(FP32, parts),
                "totals": schedule.allocate(FP32, parts, self.value_block),
                "splits": Count(splits),
            }
        operands: dict[str, TritonArgument] = {
            "q": self._matrix(problem.q, problem.head_size),
            "k": self._keys(problem.k, problem.head_size, config),
            "v": self._keys(problem.v, problem.value_size, config),
            "keys": Count(problem.keys, aligned=True),
            "masking": masking(problem.masks, self._located),
            "sequences": self._sequences(),
            "PACKED": problem.sequences is not None,
            "SPLITS": splits != 1,
        }
        shared: dict[str, TritonArgument] = {
            "out": self._matrix(
                problem.out, problem.value_size, self.output(0, problem.out.offset)
            ),
            "partials": partials,
            "batch": self.axes.sizes,
            "rows": Count(self.head_rows),
            "softmax": self._softmax(),
            "tile": {
                "M": config["block_m"],
                "N": config["block_n"],
                "HEAD": self.head_block,
                "VALUE": self.value_block,
                "GROUP": self.group,
                "TF32": arithmetic == "tf32",
                "CHUNK": 16 if arithmetic == "exact" else None,
                "CAPABILITY": self.limits.capability,
            },
        }
        warps, stages = config["warps"], config["stages"]
        yield TritonCall("attention.attention", (blocks, splits), operands | shared, warps, stages)
        if splits != 1:
            # A request that needs no split gets an empty grid, which is not launched.
            rows = self.heads * self.head_rows * minimum(splits - 1, 1)
            yield TritonCall("attention.join_keys", (rows,), {"MOST_SPLITS": _MOST_SPLITS} | shared)

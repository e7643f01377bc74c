"""Flash attention: one block for each tile of queries of each head."""

import math
from collections.abc import Iterator
from dataclasses import replace

from fuseline_kernels.cuda.calls import Address, Count, Real, TritonArgument, TritonCall, offset
from fuseline_kernels.cuda.templates.axes import Axes
from fuseline_kernels.cuda.templates.template import (
    Config,
    KernelTemplate,
    Schedule,
    power_of_two,
    require_dense_rows,
    retyped,
)
from fuseline_kernels.extents import ceil_div, product
from fuseline_kernels.problems.attention import DEAD_SCORE, Attention, Bias, Hide
from fuseline_kernels.support import Unavailable
from fuseline_kernels.tensors import View

_WIDEST_HEAD = 256
_ABSORBING = -1e30  # a fill this low swallows any score, however the score is scaled

# (block_m, block_n, warps) by arithmetic and padded head size: what compiles without spills.
_TILES = {
    ("half", 64): ((64, 64, 4), (128, 64, 8), (64, 32, 4)),
    ("half", 128): ((128, 64, 8), (64, 32, 4)),
    ("half", 256): ((64, 32, 8), (32, 32, 8)),
    ("tf32", 64): ((64, 32, 4), (128, 32, 8)),
    ("tf32", 128): ((64, 16, 8), (32, 32, 4)),
    ("tf32", 256): ((16, 16, 4),),
    ("exact", 64): ((32, 32, 4),),
    ("exact", 128): ((32, 16, 4),),
    ("exact", 256): ((32, 16, 8),),
}


def _tensor_of(mask: Bias | Hide) -> View | None:
    return mask.values if isinstance(mask, Bias) else mask.keep


class AttentionTemplate(KernelTemplate[Attention]):
    row_limits = (16,)

    def declare(self) -> None:
        problem = self.problem
        widest = max(problem.head_size, problem.value_size)
        if widest > _WIDEST_HEAD:
            raise Unavailable(f"a head of {widest} is past the kernel's limit of {_WIDEST_HEAD}")
        require_dense_rows(problem.head_size, Q=problem.q, K=problem.k)
        require_dense_rows(problem.value_size, V=problem.v, output=problem.out)
        slots = problem.q.slot, problem.k.slot, problem.v.slot
        self.dtype = self.working_type(*slots)
        self.inputs = retyped(self.inputs, self.dtype, *slots)
        self.outputs = retyped(self.outputs, self.dtype)
        self.rows = problem.sequences.longest if problem.sequences else problem.queries
        self.head_block = max(power_of_two(problem.head_size), 16)
        self.value_block = max(power_of_two(problem.value_size), 16)
        self.mask_views = [view for view in map(_tensor_of, problem.masks) if view]

    def _shared_bytes(self, block_m: int, block_n: int, stages: int) -> int:
        """An upper bound: Q, the weights on their way to the second product, and the pipeline."""
        stage = block_n * (self.head_block + self.value_block) * self.dtype.itemsize
        for view in self.mask_views:
            rows = 1 if view.strides[-2] == 0 else block_m
            stage += rows * block_n * self.inputs[view.slot].dtype.itemsize
        return block_m * (self.head_block * self.dtype.itemsize + 4 * block_n) + stages * stage

    def configs(self, rows: int | None) -> list[Config]:
        size = max(self.head_block, self.value_block, 64)
        tiles = _TILES[arithmetic := self.arithmetic(self.dtype), size]
        if rows is not None and rows <= 16:
            # Four warps spill on a head of 128 with no tensor cores, on sm_120.
            crowded = (arithmetic, size) == ("exact", 128)
            tiles = ((16, tiles[0][1], 8 if crowded else min(tiles[0][2], 4 if size < 256 else 8)),)
        configs = []
        for block_m, block_n, warps in tiles:
            for stages in (3, 2, 1):
                if self._shared_bytes(block_m, block_n, stages) < self.limits.shared_bytes:
                    tile = {"block_m": block_m, "block_n": block_n}
                    configs.append(tile | {"warps": warps, "stages": stages})
                    break
        return configs

    def _strides(self, axes: Axes, view: View) -> tuple[TritonArgument, ...]:
        return axes.strides(self._from_any_row(view))

    def _from_any_row(self, view: View) -> View:
        """Packed sequences get one more batch axis, outermost, along which their rows start."""
        if self.problem.sequences is None:
            return view
        by_row, by_column = view.strides[-2:]
        step = by_row + by_column if view in self.mask_views else by_row
        return replace(view, strides=(step, *view.strides))

    def _masks(self, axes: Axes) -> Iterator[dict[str, TritonArgument]]:
        masks = self.problem.masks
        for position, mask in enumerate(masks):
            view = _tensor_of(mask)
            hide = mask if isinstance(mask, Hide) else None
            causal = hide.causal_offset if hide else None
            revived = any(
                isinstance(later, Hide) and later.replaces and not later.fill <= DEAD_SCORE
                for later in masks[position + 1 :]
            )
            by_key = view is not None and view.strides[-2] == 0
            kills = not revived and (hide is None or hide.fill <= DEAD_SCORE)
            yield {
                "data": self.input(view.slot, view.offset) if view else None,
                "batch": self._strides(axes, view) if view else None,
                "row": offset(view.strides[-2]) if view and not by_key else None,
                "column": offset(view.strides[-1]) if view else None,
                "causal": None if causal is None else Count(causal),
                "fill": Real(hide.fill) if hide else None,
                "REPLACES": bool(hide and hide.replaces),
                "KILLS": kills and (by_key or causal is not None),
            }

    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]:
        problem = self.problem
        views = [problem.q, problem.k, problem.v, problem.out, *self.mask_views]
        batch, heads = problem.batch, product(problem.batch)
        sequences: TritonArgument = None
        if packed := problem.sequences:
            batch = (problem.queries, *batch)
            sequences = {
                "starts": self.input(packed.slot),
                "heads": Count(heads),
                "span": Count(product(batch)),  # unused, but so its range is guarded
            }
            heads *= packed.count
        axes = Axes(batch, [*map(self._from_any_row, views)])

        def matrix(view: View, data: Address) -> TritonArgument:
            strides = self._strides(axes, view)
            return {"data": data, "batch": strides, "row": offset(view.strides[-2])}

        # The exponentials are in base 2. Scores are converted before the masks, which is free,
        # only if no mask's rounding could tell.
        early = all(isinstance(mask, Hide) and mask.fill <= _ABSORBING for mask in problem.masks)
        arguments: dict[str, TritonArgument] = {
            name: matrix(view, self.input(view.slot, view.offset))
            for name, view in {"q": problem.q, "k": problem.k, "v": problem.v}.items()
        }
        masks = tuple(self._masks(axes))
        arguments |= {
            "out": matrix(problem.out, self.output(0, problem.out.offset)),
            "masks": masks,
            "MASKS": len(masks),
            "SKIPS": any(mask["KILLS"] for mask in masks),
            "DENSE": any(mask["row"] is not None for mask in masks),
            "batch": axes.sizes,
            "queries": Count(self.rows),
            "keys": Count(problem.keys, aligned=True),
            "sequences": sequences,
            "PACKED": packed is not None,
            "scale": Real(problem.scale * (math.log2(math.e) if early else 1)),
            "TO_BASE_2": 1.0 if early else math.log2(math.e),
            "ZEROES_NAN": problem.zeroes_nan,
            "tile": {
                "M": config["block_m"],
                "N": config["block_n"],
                "HEAD": problem.head_size,
                "HEAD_BLOCK": self.head_block,
                "VALUE": problem.value_size,
                "VALUE_BLOCK": self.value_block,
                "TF32": self.arithmetic(self.dtype) == "tf32",
                "EXACT": self.arithmetic(self.dtype) == "exact",
                "CAPABILITY": self.limits.capability,
            },
        }
        grid = (heads * ceil_div(self.rows, config["block_m"]),)
        yield TritonCall("attention.attention", grid, arguments, config["warps"], config["stages"])

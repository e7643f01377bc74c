"""Paged attention. Its grids depend only on the rows, so one CUDA graph serves any context."""

import math
from collections.abc import Iterator

from fuseline_kernels.cuda.calls import Count, Real, TritonArgument, TritonCall, offset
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
from fuseline_kernels.problems.paged_attention import (
    PAGE_TOKENS,
    PagedAttention,
    page_elements,
    value_stride,
)
from fuseline_kernels.tensors import View

_WIDEST_HEAD = 256
_FEW_ROWS = 32  # up to here, a step is likely to be one token of each sequence
_MOST_SPLITS = 16
_LEAST_TILE = 16  # of a product


class PagedAttentionTemplate(KernelTemplate[PagedAttention]):
    row_limits = (_FEW_ROWS,)

    def declare(self) -> None:
        problem = self.problem
        widest = max(problem.head_size, problem.value_size)
        require_at_most(widest, _WIDEST_HEAD, "values in a head")
        require_dense_rows(problem.head_size, Q=problem.q, K=problem.k)
        require_dense_rows(problem.value_size, V=problem.v)
        # A cache can't be converted on its way in, so it sets the type of the rest.
        self.dtype = self.inputs[problem.cache].dtype
        self.inputs = retyped(self.inputs, self.dtype, *range(problem.cache))
        self.outputs = retyped(self.outputs, self.dtype)
        self.head_block = max(power_of_two(problem.head_size), _LEAST_TILE)
        self.value_block = max(power_of_two(problem.value_size), _LEAST_TILE)
        self.rows = problem.rows

    def configs(self, rows: int | None) -> list[Config]:
        """The tiles are those that compile without spills."""
        arithmetic, widest = self.arithmetic(self.dtype), max(self.head_block, self.value_block)
        keys = {"half": 64, "tf32": 32, "exact": 16}[arithmetic] // (2 if widest > 128 else 1)
        tile = {"block_n": max(keys, _LEAST_TILE), "warps": 4 if widest <= 64 else 8}
        if rows is not None and rows <= _FEW_ROWS:
            splits = power_of_two(self.limits.multiprocessors // self.problem.groups)
            return [tile | {"block_m": _LEAST_TILE, "splits": min(max(splits, 2), _MOST_SPLITS)}]
        queries = 64 if arithmetic == "half" else 32
        return [tile | {"block_m": queries // (2 if widest > 128 else 1), "splits": 1}]

    def _heads(self, view: View, width: int) -> TritonArgument:
        by_row, by_head = map(offset, view.strides[:2])
        data = self.input(view.slot, view.offset)
        return {"data": data, "row": by_row, "head": by_head, "WIDTH": width}

    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]:
        problem, arithmetic = self.problem, self.arithmetic(self.dtype)
        pool, table, *_ = self.inputs[problem.cache :]
        members, splits = problem.heads // problem.groups, config["splits"]
        cache: TritonArgument = {
            "data": self.input(problem.cache),
            "table": self.input(problem.cache + 1),
            "pages": Count(pool.shape[0]),
            "sequences": Count(table.shape[0]),
            "width": Count(table.shape[1]),
            "PAGE": PAGE_TOKENS,
            "GROUPS": problem.groups,
            "ELEMENTS": page_elements(problem.head_size, problem.value_size),
            "VALUE_STRIDE": value_stride(problem.value_size),
        }
        places: TritonArgument = {
            "sequences": self.input(problem.cache + 2),
            "positions": self.input(problem.cache + 3),
            "rows": Count(self.rows),
        }
        widths = {"HEAD": self.head_block, "VALUE": self.value_block}
        appending: dict[str, TritonArgument] = {
            "k": self._heads(problem.k, problem.head_size),
            "v": self._heads(problem.v, problem.value_size),
            "cache": cache,
            "places": places,
            "tile": widths,
        }
        yield TritonCall("paged_attention.append", (self.rows, problem.groups), appending, warps=1)

        queries, partials = self.rows * problem.heads, None
        if splits > 1:
            partials = {
                "tops": schedule.allocate(FP32, queries, splits),
                "weights": schedule.allocate(FP32, queries, splits),
                "totals": schedule.allocate(FP32, queries, splits, self.value_block),
            }
        parts = math.ceil(members / config["block_m"])  # of a group with more heads than a tile
        results: dict[str, TritonArgument] = {
            "out": {"data": self.output(0), "HEADS": problem.heads, "WIDTH": problem.value_size},
            "partials": partials,
            "tile": {
                "M": config["block_m"],
                "N": config["block_n"],
                "ROWS": max(config["block_m"] // members, 1),
                "MEMBERS": members,
                "PARTS": parts,
                "SPLITS": splits,
                "WINDOW": problem.window,
                "VALUE": self.value_block,
                # Plain FMAs keep an operand's whole row in each thread's registers.
                "CHUNK": _LEAST_TILE if arithmetic == "exact" else min(self.head_block, 128),
                "TF32": arithmetic == "tf32",
                "CAPABILITY": self.limits.capability,
            },
        }
        operands: dict[str, TritonArgument] = {
            "q": self._heads(problem.q, problem.head_size),
            "cache": cache,
            "places": places,
            "scale": Real(problem.scale * math.log2(math.e)),
        }
        grid = (self.rows, problem.groups * parts, splits)
        yield TritonCall("paged_attention.attend", grid, operands | results, config["warps"], 2)
        if splits > 1:
            yield TritonCall("paged_attention.join", (queries,), results)

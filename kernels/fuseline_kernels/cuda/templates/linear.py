"""Linear layers: all of a problem's weights are the rows of one packed matrix."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from fuseline_kernels.cuda.calls import Count, Offset, TritonArgument, TritonCall, aligned
from fuseline_kernels.cuda.templates import products
from fuseline_kernels.cuda.templates.template import (
    FP32,
    Config,
    KernelTemplate,
    Schedule,
    require_dense_rows,
    retyped,
)
from fuseline_kernels.extents import ceil_div, minimum, never_negative
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.tensors import Array, Tensor

_LEAST_SPLIT_DEPTH = 512  # a shorter run saves less than the second launch costs
_MOST_SPLITS = 8  # with this least depth, none of them is ever left without a step


class LinearTemplate(KernelTemplate[Linear]):
    row_limits = (16, 128, 1024)

    def declare(self) -> None:
        problem = self.problem
        require_dense_rows(problem.depth, x=problem.x)
        self.dtype = self.working_type(problem.x.slot)
        self.inputs = retyped(self.inputs, self.dtype, problem.x.slot)
        self.outputs = retyped(self.outputs, self.dtype)
        self.rows = problem.rows
        self.columns = sum(problem.widths)
        self.pitch = products.padded_depth(problem.depth)
        self.weights = (Tensor(self.dtype, (self.columns, self.pitch)),)
        if problem.has_bias:
            self.weights += (Tensor(FP32, (self.columns,)),)

    def pack(self, weights: Weights) -> tuple[Array, ...]:
        problem = self.problem
        matrix = np.zeros((self.columns, self.pitch), self.dtype)
        bias = np.zeros(self.columns, FP32)
        for i, end in enumerate(accumulate(problem.widths)):
            # A gate and its value sit side by side, so one thread ends up with both.
            rows = slice(i, None, 2) if problem.gated else slice(end - problem.widths[i], end)
            products.pack_matrix(matrix[rows], weights[f"weight{i}"], self.arithmetic(self.dtype))
            bias[rows] = weights.get(f"bias{i}", 0)
        return (matrix, bias)[: len(self.weights)]

    def configs(self, rows: int | None) -> list[Config]:
        problem, arithmetic = self.problem, self.arithmetic(self.dtype)
        most = products.LARGEST_TILE
        if not aligned(self.dtype, problem.x.offset, problem.x.strides[0], problem.depth):
            most = products.TILE_OF_SCALAR_LOADS
        elif problem.activation == "gelu" or problem.saves_preactivation:
            most = products.TILE_BESIDE_EPILOGUE
        tiles = products.tile_configs(
            self.limits, self.dtype, arithmetic, rows, self.columns, most_results=most
        )
        configs = [tile | {"splits": 1} for tile in tiles]
        if rows and tiles[0]["block_m"] < 64:
            blocks = -(-rows // tiles[0]["block_m"]) * -(-self.columns // tiles[0]["block_n"])
            spare = 2 * self.limits.multiprocessors // max(blocks, 1)
            splits = min(spare, problem.depth // _LEAST_SPLIT_DEPTH, _MOST_SPLITS)
            if splits > 1:
                configs.insert(0, tiles[0] | {"splits": splits})
        return configs

    def _x_suits_tma(self) -> bool:
        """A descriptor's rows start on 16 bytes, and do not overlap."""
        x = self.problem.x
        apart = never_negative(x.strides[0] - self.problem.depth)
        return apart and aligned(self.dtype, x.offset, x.strides[0])

    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]:
        problem, splits = self.problem, config["splits"]
        spans = (self.columns,) if problem.gated else problem.widths
        starts = list(accumulate(spans, initial=0))
        tiles = list(accumulate((-(-span // config["block_n"]) for span in spans), initial=0))
        outputs: tuple[TritonArgument, ...] = tuple(
            {
                "data": self.output(i),
                "width": Count(problem.widths[i], aligned=True),
                "first_weight": Count(starts[i], aligned=True),
                "first_tile": Count(tiles[i]),
            }
            for i in range(len(spans))
        )
        partials = None
        if splits > 1:
            rows = minimum(self.rows, schedule.max_rows) if schedule.max_rows else self.rows
            partials = schedule.allocate(FP32, splits, rows, tiles[-1] * config["block_n"])
        shared: dict[str, TritonArgument] = {
            "partials": partials,
            "outputs": outputs,
            "rows": Count(self.rows),
            "column_tiles": Count(tiles[-1]),
            "epilogue": {
                "bias": self.weight(1) if problem.has_bias else None,
                "saved": self.output(1) if problem.saves_preactivation else None,
                "ACTIVATION": problem.activation,
                "GATED": problem.gated,
            },
            "tile": products.tile_constants(config, self.arithmetic(self.dtype), self.limits),
        }
        x_by_tma = bool(config["tma"]) and self._x_suits_tma()
        operands: dict[str, TritonArgument] = {
            "x": self.input(problem.x.slot, problem.x.offset),
            "stride": Offset(problem.x.strides[0]),
            "depth": Count(problem.depth, aligned=True),
            "weights": self.weight(0),
            "columns": Count(self.columns),
            "pitch": Count(self.pitch, aligned=True),
            "X_BY_TMA": x_by_tma,
            "RAGGED": problem.depth % config["block_k"] != 0,
        }
        blocks = ceil_div(self.rows, config["block_m"]) * tiles[-1]
        yield TritonCall(
            "linear.linear",
            (blocks, splits),
            operands | shared,
            config["warps"],
            config["stages"],
            descriptors=config["tma"] + x_by_tma,
        )
        if splits > 1:
            yield TritonCall("linear.join_splits", (blocks,), {"splits": Count(splits)} | shared)

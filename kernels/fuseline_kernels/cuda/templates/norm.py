"""LayerNorm and RMSNorm: each row stays in registers from its load to its store."""

from collections.abc import Iterator

import numpy as np

from fuseline_kernels.cuda.calls import Count, Real, TritonArgument, TritonCall
from fuseline_kernels.cuda.templates.template import (
    FP32,
    Config,
    KernelTemplate,
    Schedule,
    power_of_two,
    retyped,
)
from fuseline_kernels.extents import ceil_div
from fuseline_kernels.problems.norm import Norm
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.support import Unavailable
from fuseline_kernels.tensors import Array, Tensor

_WIDEST = 16384


class NormTemplate(KernelTemplate[Norm]):
    def declare(self) -> None:
        problem = self.problem
        if problem.width > _WIDEST:
            raise Unavailable(f"a row of {problem.width} is past the {_WIDEST} that registers hold")
        dtype = self.working_type(*range(len(self.inputs)))
        if self.precision != "auto":
            # Only what comes from a product, or goes to one, is narrowed: never the stream.
            self.inputs = retyped(self.inputs, FP32)
            self.outputs = wide = retyped(self.outputs, FP32)
            if problem.read_by != "others":
                self.outputs = retyped(wide, dtype, 0)
            if problem.read_by == "both" and dtype != FP32:
                self.outputs += wide[:1]
            if problem.residual_rows is not None:
                self.inputs = retyped(self.inputs, dtype, 0)
        self.rows = problem.rows
        self.weights = tuple(Tensor(FP32, shape) for shape in problem.weight_shapes().values())

    def pack(self, weights: Weights) -> tuple[Array, ...]:
        names = self.problem.weight_shapes()
        return tuple(np.ascontiguousarray(weights[name], FP32) for name in names)

    def configs(self, rows: int | None) -> list[Config]:
        block = power_of_two(self.problem.width)
        configs: list[Config] = []
        for per_thread in (8, 16):
            config = {
                "block_rows": max(128 * per_thread // block, 1),
                "warps": min(max(block // (32 * per_thread), 4), 16),
            }
            if config not in configs:
                configs.append(config)
        return configs

    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]:
        problem = self.problem
        period, last = problem.residual_rows, len(self.outputs) - 1
        arguments: dict[str, TritonArgument] = {
            "x": self.input(0),
            "residual": None if period is None else self.input(1),
            "period": None if period is None or period == self.rows else Count(period),
            "scale": self.weight(0),
            "bias": self.weight(1) if problem.has_bias else None,
            "out": self.output(0),
            "wide": self.output(last) if last >= len(problem.outputs) else None,
            "saved": self.output(1) if problem.saves_sum else None,
            "rows": Count(self.rows),
            "epsilon": Real(problem.epsilon),
            "WIDTH": problem.width,
            "CENTRED": problem.centred,
            "ROWS": config["block_rows"],
            "BLOCK": power_of_two(problem.width),
        }
        grid = (ceil_div(self.rows, config["block_rows"]),)
        yield TritonCall("norm.norm", grid, arguments, config["warps"])

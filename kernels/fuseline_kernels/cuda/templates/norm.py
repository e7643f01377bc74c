"""LayerNorm and RMSNorm: each row stays in registers from its load to its store."""

from collections.abc import Iterator

import numpy as np

from fuseline_kernels.cuda.calls import Count, Real, TritonArgument, TritonCall
from fuseline_kernels.cuda.templates.elementwise import Spelled
from fuseline_kernels.cuda.templates.template import (
    FP32,
    Config,
    KernelTemplate,
    Schedule,
    power_of_two,
    require_at_most,
    retyped,
)
from fuseline_kernels.extents import ceil_div
from fuseline_kernels.problems.elementwise import Elementwise
from fuseline_kernels.problems.norm import Norm
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.support import Unavailable
from fuseline_kernels.tensors import Array, Tensor

_WIDEST = 16384
_NO_FORMULA = Elementwise(inputs=(), outputs=(), shape=(), operands=(), steps=(), results=())


class NormTemplate(KernelTemplate[Norm]):
    def declare(self) -> None:
        problem = self.problem
        require_at_most(problem.width, _WIDEST, "values in a row")
        if problem.source and Spelled(problem.source, self.input).shape[-1] != problem.width:
            raise Unavailable(
                "the elementwise operations ahead of the norm can't be computed one row at a time"
            )
        stored = range(0 if problem.source else len(self.inputs))
        dtype = self.working_type(*stored)
        if self.precision != "auto":
            # Only a matmul's inputs and outputs are narrowed. The residual stream stays in fp32.
            self.inputs = self.inputs if problem.source else retyped(self.inputs, FP32)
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
            **self._rows_of_x(),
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

    def _rows_of_x(self) -> dict[str, TritonArgument]:
        if (source := self.problem.source) is None:
            return {
                "x": self.input(0),
                **Spelled(_NO_FORMULA, self.input).arguments(),
                "REGISTER": 0,
            }
        spelled = Spelled(source, self.input)
        return {"x": None, **spelled.arguments(), "REGISTER": spelled.register(source.results[0])}

"""A router: one launch for the logits, and one that picks each row's experts."""

from collections.abc import Iterator

import numpy as np

from fuseline_kernels.cuda.calls import Count, TritonArgument, TritonCall
from fuseline_kernels.cuda.templates import products
from fuseline_kernels.cuda.templates.experts import require_few
from fuseline_kernels.cuda.templates.template import (
    FP32,
    Config,
    KernelTemplate,
    Schedule,
    power_of_two,
)
from fuseline_kernels.extents import ceil_div
from fuseline_kernels.problems.experts import Routing
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.tensors import Array, Tensor

_FEW_ROWS = 256
# A router has too few columns to fill the card, so its depth is always split.
_LEAST_SPLIT_DEPTH, _MOST_SPLITS = 256, 16


class RoutingTemplate(KernelTemplate[Routing]):
    """Tensors keep their types at every precision: a rounded logit can pick another expert."""

    row_limits = (_FEW_ROWS,)

    def declare(self) -> None:
        problem = self.problem
        require_few(problem.experts)
        self.rows = problem.rows
        self.on_tensor_cores = self.precision != "fp32"
        self.block_n = min(max(power_of_two(problem.experts), 16), 64)
        self.columns = -(-problem.experts // self.block_n) * self.block_n
        self.pitch = products.padded_depth(problem.depth)
        parts = 2 if self.on_tensor_cores else 1
        self.weights = (
            Tensor(FP32, (parts, self.columns, self.pitch)),
            Tensor(FP32, (problem.experts,)),
        )

    def pack(self, weights: Weights) -> tuple[Array, ...]:
        """For tensor cores, the weights rounded to TF32, and then their rounding error."""
        experts = self.problem.experts
        parts, rest = np.zeros_like(self.weights[0].empty({})), weights["weight"].astype(FP32)
        for part in parts:
            products.pack_matrix(part[:experts], rest, "tf32" if self.on_tensor_cores else "exact")
            rest = rest - part[:experts, : len(rest)].T
        return parts, np.ascontiguousarray(weights.get("bias", np.zeros(experts)), FP32)

    def configs(self, rows: int | None) -> list[Config]:
        heights = (16, 64) if rows is not None and rows <= _FEW_ROWS else (64, 16)
        return [{"block_m": block_m} for block_m in heights]

    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]:
        problem, block_m = self.problem, config["block_m"]
        splits = min(max(problem.depth // _LEAST_SPLIT_DEPTH, 1), _MOST_SPLITS)
        partials = schedule.allocate(FP32, self.rows, splits, self.columns)
        multiplying: dict[str, TritonArgument] = {
            "x": self.input(0),
            "weights": self.weight(0),
            "partials": partials,
            "rows": Count(self.rows),
            "DEPTH": problem.depth,
            "PITCH": self.pitch,
            "COLUMNS": self.columns,
            "SPLITS": splits,
            "tile": {
                "M": block_m,
                "N": self.block_n,
                "K": 32 if self.on_tensor_cores else 16,
                "TF32": self.on_tensor_cores,
                "CAPABILITY": self.limits.capability,
            },
        }
        grid = (ceil_div(self.rows, block_m), self.columns // self.block_n, splits)
        warps = 2 if block_m * self.block_n <= 16 * 16 else 4
        yield TritonCall("routing.router_logits", grid, multiplying, warps, stages=3)
        choosing: dict[str, TritonArgument] = {
            "partials": partials,
            "bias": self.weight(1),
            "shares": self.output(0),
            "indices": self.output(1),
            "COLUMNS": self.columns,
            "SPLITS": splits,
            "EXPERTS": problem.experts,
            "EXPERT_BLOCK": power_of_two(problem.experts),
            "CHOSEN": problem.chosen,
            "RENORMALISED": problem.renormalised,
        }
        # With one warp, the reductions need no shared memory and no barrier.
        yield TritonCall("routing.choose_experts", (self.rows,), choosing, warps=1)

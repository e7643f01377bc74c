"""A mixture of experts. Grids cover the worst routing, so the host never learns the real one."""

from collections.abc import Iterator

import numpy as np

from fuseline_kernels.cuda.calls import Address, Count, TritonArgument, TritonCall, aligned
from fuseline_kernels.cuda.templates import products
from fuseline_kernels.cuda.templates.template import (
    FP32,
    Config,
    KernelTemplate,
    Schedule,
    power_of_two,
    retyped,
)
from fuseline_kernels.extents import ceil_div, floor_div, minimum
from fuseline_kernels.problems.experts import Experts, Routing
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.support import Unavailable
from fuseline_kernels.tensors import Array, Tensor

_MOST_EXPERTS = 512
_INT32 = np.dtype(np.int32)


def _require_few(experts: int) -> None:
    if experts > _MOST_EXPERTS:
        raise Unavailable(f"{experts} experts are past the kernel's limit of {_MOST_EXPERTS}")


class RoutingTemplate(KernelTemplate[Routing]):
    """Tensors keep their types at every precision: a rounded logit can pick another expert."""

    def declare(self) -> None:
        problem = self.problem
        _require_few(problem.experts)
        self.rows = problem.rows
        self.block = power_of_two(problem.experts)
        self.weights = (Tensor(FP32, (problem.experts, problem.depth)),)
        self.weights += (Tensor(FP32, (problem.experts,)),)

    def pack(self, weights: Weights) -> tuple[Array, ...]:
        bias = weights.get("bias", np.zeros(self.problem.experts))
        return np.ascontiguousarray(weights["weight"].T, FP32), np.ascontiguousarray(bias, FP32)

    def configs(self, rows: int | None) -> list[Config]:
        depth = power_of_two(self.problem.depth)
        return [
            {"block_k": min(512 * warps // self.block, depth), "warps": warps} for warps in (8, 4)
        ]

    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]:
        problem = self.problem
        arguments: dict[str, TritonArgument] = {
            "x": self.input(0),
            "weights": self.weight(0),
            "bias": self.weight(1),
            "shares": self.output(0),
            "indices": self.output(1),
            "DEPTH": problem.depth,
            "EXPERTS": problem.experts,
            "CHOSEN": problem.chosen,
            "RENORMALISED": problem.renormalised,
            "EXPERT_BLOCK": self.block,
            "K": config["block_k"],
        }
        yield TritonCall("experts.route", (self.rows,), arguments, config["warps"])


class ExpertsTemplate(KernelTemplate[Experts]):
    """A *pair* is one row's choice of one expert."""

    row_limits = (32, 512)

    def declare(self) -> None:
        problem = self.problem
        _require_few(problem.experts)
        self.dtype = self.working_type(0)
        self.inputs = retyped(self.inputs, self.dtype, 0)
        self.outputs = retyped(self.outputs, self.dtype)
        self.rows = problem.rows
        self.pairs = problem.rows * problem.chosen
        self.shapes = (
            (problem.experts, 2 * problem.hidden, products.padded_depth(problem.depth)),
            (problem.experts, problem.width, products.padded_depth(problem.hidden)),
        )
        self.weights = tuple(Tensor(self.dtype, shape) for shape in self.shapes)

    def pack(self, weights: Weights) -> tuple[Array, ...]:
        inward, outward = (np.zeros(shape, self.dtype) for shape in self.shapes)
        places = {"gate": inward[:, 0::2], "up": inward[:, 1::2], "down": outward}
        for name, place in places.items():
            for packed, matrix in zip(place, weights[name], strict=True):
                products.pack_matrix(packed, matrix, self.arithmetic(self.dtype))
        return inward, outward

    def configs(self, rows: int | None) -> list[Config]:
        problem = self.problem
        each = None if rows is None else -(-rows * problem.chosen // problem.experts)
        arithmetic = self.arithmetic(self.dtype)
        vectors = aligned(self.dtype, problem.depth, problem.hidden)
        return products.tile_configs(
            self.limits,
            self.dtype,
            arithmetic,
            each,
            problem.width,
            groups=problem.experts,
            most_results=products.TILE_BESIDE_EPILOGUE
            if vectors
            else products.TILE_OF_SCALAR_LOADS,
        )

    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]:
        problem = self.problem
        order = schedule.allocate(_INT32, self.pairs)
        spans = schedule.allocate(_INT32, problem.experts, 2)
        hidden = schedule.allocate(self.dtype, self.pairs, problem.hidden)
        results = schedule.allocate(FP32, self.pairs, problem.width)
        sorting: dict[str, TritonArgument] = {"order": order, "spans": spans}
        # Every expert that has a pair may end on a tile with a single one.
        used = minimum(self.pairs, problem.experts)
        row_tiles = used + floor_div(self.pairs - used, config["block_m"])

        def product(stage: int, x: Address, depth: int, out: Address) -> TritonCall:
            _, columns, pitch = self.shapes[stage]
            arguments: dict[str, TritonArgument] = {
                "x": x,
                "weights": self.weight(stage),
                "out": out,
                **sorting,
                "DEPTH": depth,
                "COLUMNS": columns,
                "PITCH": pitch,
                "EXPERTS": problem.experts,
                "EXPERT_BLOCK": power_of_two(problem.experts),
                "CHOSEN": problem.chosen,
                "GATE": None if stage else problem.activation,
                "tile": products.tile_constants(config, self.arithmetic(self.dtype), self.limits),
            }
            grid = (row_tiles * -(-columns // config["block_n"]),)
            warps, stages = config["warps"], config["stages"]
            return TritonCall(
                "experts.expert_product", grid, arguments, warps, stages, config["tma"]
            )

        indices: dict[str, TritonArgument] = {"indices": self.input(2), "pairs": Count(self.pairs)}
        yield TritonCall(
            "experts.sort_pairs", (problem.experts,), indices | sorting | {"BLOCK": 1024}
        )
        yield product(0, self.input(0), problem.depth, hidden)
        yield product(1, hidden, problem.hidden, results)
        block = min(power_of_two(problem.width), 1024)
        combining: dict[str, TritonArgument] = {
            "results": results,
            "shares": self.input(1),
            "indices": self.input(2),
            "out": self.output(0),
            "WIDTH": problem.width,
            "EXPERTS": problem.experts,
            "CHOSEN": problem.chosen,
            "BLOCK": block,
        }
        yield TritonCall("experts.combine", (self.rows, ceil_div(problem.width, block)), combining)

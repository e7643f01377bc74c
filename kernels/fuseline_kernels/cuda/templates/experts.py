"""A mixture of experts. Grids fit the worst-case routing, so the host never reads the real one."""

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
    require_at_most,
    retyped,
)
from fuseline_kernels.extents import ceil_div, floor_div, maximum, minimum
from fuseline_kernels.problems.experts import Experts
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.tensors import Array, Tensor

_MOST_EXPERTS = 512
# Each block of the sort reads the counts of all others, so there are not many.
_LEAST_RUN, _MOST_RUNS = 256, 64
_INT32 = np.dtype(np.int32)


def require_few(experts: int) -> None:
    require_at_most(experts, _MOST_EXPERTS, "experts")


class ExpertsTemplate(KernelTemplate[Experts]):
    """A *pair* is one row's choice of one expert."""

    row_limits = (32, 128, 512, 2048)

    def declare(self) -> None:
        problem = self.problem
        require_few(problem.experts)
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

    def _sort(self, schedule: Schedule, results: dict[str, TritonArgument]) -> Iterator[TritonCall]:
        length = maximum(ceil_div(self.pairs, _MOST_RUNS), _LEAST_RUN)
        runs = ceil_div(self.pairs, length)
        bins = max(power_of_two(self.problem.experts + 1), 32)
        arguments: dict[str, TritonArgument] = {
            "runs": {
                "indices": self.input(2),
                "pairs": Count(self.pairs),
                "length": Count(length),
                "EXPERTS": self.problem.experts,
                "BINS": bins,
            },
            "counts": schedule.allocate(_INT32, _MOST_RUNS, bins),
        }
        yield TritonCall("sorting.count_pairs", (maximum(runs - 1, 0),), arguments)
        yield TritonCall("sorting.place_pairs", (runs,), arguments | results)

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
                "weights": products.packed_weights(
                    self.weight(stage), problem.experts * columns, pitch, config
                ),
                "out": out,
                **sorting,
                "DEPTH": depth,
                "COLUMNS": columns,
                "EXPERTS": problem.experts,
                "EXPERT_BLOCK": power_of_two(problem.experts),
                "CHOSEN": problem.chosen,
                "GATE": None if stage else problem.activation,
                "tile": products.tile_constants(config, self.arithmetic(self.dtype), self.limits),
            }
            grid = (row_tiles * -(-columns // config["block_n"]),)
            warps, stages = config["warps"], config["stages"]
            return TritonCall("experts.expert_product", grid, arguments, warps, stages)

        yield from self._sort(schedule, sorting)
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

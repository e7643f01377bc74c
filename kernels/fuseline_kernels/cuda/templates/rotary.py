"""Rotary embedding: each block rotates a few heads."""

from collections.abc import Iterator
from typing import Any

from fuseline_kernels.cuda.calls import Count, TritonArgument, TritonCall, offset
from fuseline_kernels.cuda.templates.axes import Axes
from fuseline_kernels.cuda.templates.template import (
    Config,
    KernelTemplate,
    Schedule,
    power_of_two,
    require_at_most,
    require_dense_rows,
    retyped,
)
from fuseline_kernels.extents import ceil_div, product
from fuseline_kernels.problems.rotary import Rotary
from fuseline_kernels.tensors import View

_WIDEST_HEAD = 2048


def table(template: KernelTemplate[Any], view: View, axes: Axes) -> TritonArgument:
    """Cosines or sines, over (*batch, 2, pairs)."""
    return {
        "data": template.input(view.slot, view.offset),
        "batch": axes.strides(view),
        "member": offset(view.strides[-2]),
        "pair": offset(view.strides[-1]),
    }


class RotaryTemplate(KernelTemplate[Rotary]):
    def declare(self) -> None:
        problem = self.problem
        require_at_most(problem.head_size, _WIDEST_HEAD, "values in a head")
        require_dense_rows(problem.head_size, x=problem.x, output=problem.out)
        # The tables keep their type: they are small, and shared by every layer.
        dtype = self.working_type(problem.x.slot)
        self.inputs = retyped(self.inputs, dtype, problem.x.slot)
        self.outputs = retyped(self.outputs, dtype)
        self.rows = product(problem.batch)

    def configs(self, rows: int | None) -> list[Config]:
        head = power_of_two(self.problem.head_size)
        return [{"block_rows": max(64 * 32 * n // head, 1), "warps": 4 * n} for n in (1, 2)]

    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]:
        problem = self.problem
        x, out = problem.x, problem.out
        axes = Axes(problem.batch, [x, problem.cos, problem.sin, out])
        rest = problem.head_size - 2 * problem.pairs
        arguments: dict[str, TritonArgument] = {
            "x": {"data": self.input(x.slot, x.offset), "batch": axes.strides(x)},
            "cos": table(self, problem.cos, axes),
            "sin": table(self, problem.sin, axes),
            "out": {"data": self.output(0, out.offset), "batch": axes.strides(out)},
            "batch": axes.sizes,
            "rows": Count(self.rows),
            "PAIRS": problem.pairs,
            "REST": rest,
            "INTERLEAVED": problem.interleaved,
            "ROWS": config["block_rows"],
            "PAIR_BLOCK": power_of_two(problem.pairs),
            "REST_BLOCK": power_of_two(rest),
        }
        grid = (ceil_div(self.rows, config["block_rows"]),)
        yield TritonCall("rotary.rotary", grid, arguments, config["warps"])

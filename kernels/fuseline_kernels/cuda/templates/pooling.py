"""Pooling, and reductions as pooling over images that are one pixel wide."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from fuseline_kernels.cuda.calls import Count, TritonArgument, TritonCall, count
from fuseline_kernels.cuda.templates.template import (
    Config,
    KernelTemplate,
    Schedule,
    channels_last,
    power_of_two,
    retyped,
)
from fuseline_kernels.extents import Extent, ceil_div
from fuseline_kernels.problems.pooling import Pooling, Reduction
from fuseline_kernels.support import Unavailable

P = TypeVar("P", Pooling, Reduction)

_TILE = 1024  # elements: 8 for each thread of 4 warps
_SMALL_WINDOW = 16  # taps, which a thread takes one after another


class _Side(NamedTuple):
    """How windows step along one axis of an image."""

    size: Extent
    taps: Extent
    windows: Extent = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0


class _WindowTemplate(KernelTemplate[P]):
    images: Extent
    channels: Extent
    sides: tuple[_Side, ...]
    counts_padding = True

    def configs(self, rows: int | None) -> list[Config]:
        taps = self.sides[0].taps * self.sides[1].taps
        channels = min(power_of_two(self.channels), 64) if isinstance(self.channels, int) else 64
        together = _TILE // channels
        if isinstance(taps, int):
            together = 1 if taps <= _SMALL_WINDOW else min(power_of_two(taps), together)
        return [{"pixels": _TILE // channels // together, "taps": together, "channels": channels}]

    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]:
        down, across = self.sides
        pixels = self.images * down.windows * across.windows
        channel_tiles = ceil_div(self.channels, config["channels"])
        arguments: dict[str, TritonArgument] = {
            "x": self.input(0),
            "out": self.output(0),
            "pixels": Count(pixels),
            "channels": count(self.channels),
            "channel_tiles": count(channel_tiles),
            "taps": count(down.taps * across.taps),
            "down": {name: count(extent) for name, extent in down._asdict().items()},
            "across": {name: count(extent) for name, extent in across._asdict().items()},
            "FUNCTION": self.problem.function,
            "COUNTS_PADDING": self.counts_padding,
            "PIXELS": config["pixels"],
            "TAPS": config["taps"],
            "CHANNELS": config["channels"],
        }
        grid = (ceil_div(pixels, config["pixels"]) * channel_tiles,)
        yield TritonCall("pooling.pool", grid, arguments)


class PoolingTemplate(_WindowTemplate[Pooling]):
    """Its images are channels last, like those of the convolution kernel."""

    def declare(self) -> None:
        problem, dtype = self.problem, self.working_type(0)
        self.images, self.channels, *sizes = problem.inputs[0].shape
        self.inputs = retyped(map(channels_last, self.inputs), dtype)
        self.outputs = retyped(self.outputs, dtype)
        if problem.window is None:
            self.sides = tuple(_Side(size, size) for size in sizes)
            return
        steps = (problem.strides, problem.dilations, problem.pads)
        self.sides = tuple(map(_Side, sizes, problem.window, self.outputs[0].shape[2:], *steps))
        self.outputs = tuple(map(channels_last, self.outputs))
        self.counts_padding = problem.counts_padding


class ReductionTemplate(_WindowTemplate[Reduction]):
    """Tensors keep their types at every precision."""

    def declare(self) -> None:
        problem = self.problem
        if self.inputs[0].dtype.kind in "biu" and problem.function != "sum":
            raise Unavailable(f"there is no CUDA kernel for the {problem.function} of integers")
        self.images, self.channels = problem.outer, problem.inner
        self.sides = (_Side(problem.length, problem.length), _Side(1, 1))

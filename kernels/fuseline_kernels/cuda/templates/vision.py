"""Preprocessing: each thread makes all the channels of a few pixels."""

from collections.abc import Iterator

import numpy as np

from fuseline_kernels.cuda.calls import Count, Real, TritonArgument, TritonCall, count, offset
from fuseline_kernels.cuda.templates.template import (
    FLOATS,
    FP32,
    Config,
    KernelTemplate,
    Schedule,
    channels_last,
    require_at_most,
    retyped,
)
from fuseline_kernels.extents import ceil_div, product
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.problems.vision import Preprocess
from fuseline_kernels.tensors import Array, Tensor, View

_MOST_CHANNELS = 16  # the kernel unrolls them


class PreprocessTemplate(KernelTemplate[Preprocess]):
    def declare(self) -> None:
        problem = self.problem
        channels, (height, width) = len(problem.channels), problem.size
        require_at_most(channels, _MOST_CHANNELS, "channels")
        if self.precision != "auto":
            self.outputs = retyped(self.outputs, FLOATS[self.precision])
        self.out = problem.out
        shape = (problem.batch, channels, height, width)
        planar = all(
            size == 1 or problem.out.strides[axis] == product(shape[axis + 1 :])
            for axis, size in enumerate(shape)
        )
        if planar and self.outputs[0].shape == shape:
            # A convolution nearly always comes next, and takes its input in this order.
            self.outputs = (channels_last(self.outputs[0]),)
            self.out = View(0, (height * width * channels, 1, width * channels, channels))
        self.weights = (Tensor(FP32, (2, channels)),)

    def pack(self, weights: Weights) -> tuple[Array, ...]:
        return (np.stack([weights["scale"], weights["shift"]]).astype(FP32),)

    def configs(self, rows: int | None) -> list[Config]:
        return [{"pixels": 256, "warps": 4}, {"pixels": 256, "warps": 8}]

    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]:
        problem, image = self.problem, self.problem.image
        pixels = problem.batch * product(problem.size)
        arguments: dict[str, TritonArgument] = {
            "image": self.input(image.slot, image.offset),
            "image_strides": tuple(map(offset, image.strides)),
            "out": self.output(0, self.out.offset),
            "out_strides": tuple(map(offset, self.out.strides)),
            "affine": self.weight(0),
            "axes": tuple(
                {
                    "source": count(problem.source_size[axis]),
                    "size": count(problem.size[axis]),
                    "scale": Real(problem.scales[axis]) if problem.scales else None,
                }
                for axis in (0, 1)
            ),
            "pixels": Count(pixels),
            "channels": problem.channels,
            "COORDINATES": problem.coordinates,
            "BLOCK": config["pixels"],
        }
        grid = (ceil_div(pixels, config["pixels"]),)
        yield TritonCall("vision.preprocess", grid, arguments, config["warps"])

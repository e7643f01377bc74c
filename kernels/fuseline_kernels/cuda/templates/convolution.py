"""Convolution as a product of pixels with filters, whose depth runs over taps and channels."""

import math
from collections.abc import Iterator

import numpy as np

from fuseline_kernels.cuda.calls import Count, Descriptor, TritonArgument, TritonCall, aligned
from fuseline_kernels.cuda.limits import DEPTH_STEP
from fuseline_kernels.cuda.templates import products
from fuseline_kernels.cuda.templates.template import (
    FP32,
    Config,
    KernelTemplate,
    Schedule,
    channels_last,
    power_of_two,
    retyped,
)
from fuseline_kernels.extents import ceil_div, product
from fuseline_kernels.problems.convolution import Convolution
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.tensors import Array, Tensor

_CHANNEL_STEP = 32


class ConvolutionTemplate(KernelTemplate[Convolution]):
    # Filters may be so few that the rows alone have to fill the card.
    row_limits = (*products.ROW_LIMITS, 16384)

    def declare(self) -> None:
        problem = self.problem
        self.dtype = self.working_type(*range(len(self.inputs)))
        self.inputs = tuple(map(channels_last, retyped(self.inputs, self.dtype)))
        self.outputs = tuple(map(channels_last, retyped(self.outputs, self.dtype)))
        self.rows = product(self.outputs[0].shape[:3])
        # A step of the product lies within one tap or, with few channels, covers whole taps.
        self.padded = -(-problem.channels // _CHANNEL_STEP) * _CHANNEL_STEP
        self.padded = min(self.padded, power_of_two(problem.channels))
        self.depth = math.prod(problem.window) * self.padded
        self.pitch = products.padded_depth(self.depth)
        self.weights = (
            Tensor(self.dtype, (problem.filters, self.pitch)),
            Tensor(FP32, (problem.filters,)),
        )

    def pack(self, weights: Weights) -> tuple[Array, ...]:
        problem = self.problem
        taps = np.zeros((*problem.window, self.padded, problem.filters), weights["weight"].dtype)
        taps[:, :, : problem.channels] = weights["weight"].transpose(2, 3, 1, 0)
        matrix = np.zeros((problem.filters, self.pitch), self.dtype)
        products.pack_matrix(matrix, taps.reshape(self.depth, -1), self.arithmetic(self.dtype))
        return matrix, np.ascontiguousarray(weights["bias"], FP32)

    def configs(self, rows: int | None) -> list[Config]:
        vectors = aligned(self.dtype, self.problem.channels)
        return products.tile_configs(
            self.limits,
            self.dtype,
            self.arithmetic(self.dtype),
            rows,
            self.problem.filters,
            fewest_rows=self.fewest_rows(rows),
            split_over=self.depth,
            most_k=max(math.gcd(self.padded, DEPTH_STEP), _CHANNEL_STEP),
            most_results=products.TILE_BESIDE_EPILOGUE
            if vectors
            else products.TILE_OF_SCALAR_LOADS,
        )

    def _image(self, config: Config) -> TritonArgument:
        """TMA can load the rows of a pointwise convolution. Those of any other are gathered."""
        problem = self.problem
        pixels = Descriptor(
            self.input(0),
            (self.rows, problem.channels),
            (problem.channels, 1),
            (config["block_m"], config["block_k"]),
            rounds=self.arithmetic(self.dtype) == "tf32",
        )
        pointwise = {*problem.window, *problem.strides} == {1} and not any(problem.pads)
        if pointwise and config["tma"] and pixels.encodable:
            return pixels
        return {
            "data": self.input(0),
            "axes": tuple(
                {
                    "source": Count(self.inputs[0].shape[1 + axis]),
                    "size": Count(self.outputs[0].shape[1 + axis]),
                    "stride": Count(problem.strides[axis]),
                    "pad": Count(problem.pads[axis]),
                    "WINDOW": problem.window[axis],
                    "DILATION": problem.dilations[axis],
                }
                for axis in (0, 1)
            ),
            "channels": Count(problem.channels, aligned=True),
            "NARROW": self.padded if self.padded < config["block_k"] else 0,
        }

    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]:
        problem = self.problem
        tiles = ceil_div(self.rows, config["block_m"]) * -(-problem.filters // config["block_n"])
        splits, splitting = products.split_depth(tiles, config, schedule, self.limits)
        # Sizes are parameters, so that the many layers of a network share a few cubins.
        arguments: dict[str, TritonArgument] = {
            "x": self._image(config),
            "weights": products.packed_weights(self.weight(0), problem.filters, self.pitch, config),
            "bias": self.weight(1),
            "residual": self.input(1) if len(self.inputs) > 1 else None,
            "out": self.output(0),
            "pixels": Count(self.rows),
            "filters": Count(problem.filters, aligned=True),
            "depth": Count(self.depth),
            "ACTIVATION": problem.activation,
            "tile": products.tile_constants(config, self.arithmetic(self.dtype), self.limits),
            "splitting": splitting,
        }
        yield TritonCall(
            "convolution.convolution", (tiles, splits), arguments, config["warps"], config["stages"]
        )

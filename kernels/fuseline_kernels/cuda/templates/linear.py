"""Linear layers: all of a problem's weights are the rows of one packed matrix."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from fuseline_kernels.cuda.calls import (
    Count,
    Descriptor,
    TritonArgument,
    TritonCall,
    aligned,
    offset,
)
from fuseline_kernels.cuda.templates import products
from fuseline_kernels.cuda.templates.axes import Axes
from fuseline_kernels.cuda.templates.integers import IntegerProduct
from fuseline_kernels.cuda.templates.rotary import table
from fuseline_kernels.cuda.templates.rounding import RoundedRows, grid_argument
from fuseline_kernels.cuda.templates.template import (
    FP32,
    INT8,
    INT32,
    Config,
    KernelTemplate,
    Schedule,
    require_dense_rows,
    retyped,
)
from fuseline_kernels.extents import ceil_div, evaluate, minimum, never_negative
from fuseline_kernels.problems.linear import Linear, Rotation
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.tensors import Array, Tensor

_MOST_CONFIGS = 5  # each may cost a compilation
_STEP_OF_SHORT_RUNS = 32  # with a scale and a zero point for each weight, such tiles take 80 KB


def _paired_columns(rotation: Rotation) -> Array:
    """An output's columns in the order that makes neighbours of each pair's members."""
    head = np.arange(rotation.head_size)
    if not rotation.interleaved:
        parts = np.split(head, [2 * rotation.pairs])
        head = np.concatenate([part.reshape(2, len(part) // 2).T.ravel() for part in parts])
    return (np.arange(rotation.heads)[:, None] * rotation.head_size + head).ravel()


class LinearTemplate(KernelTemplate[Linear]):
    row_limits = products.ROW_LIMITS

    def declare(self) -> None:
        problem = self.problem
        require_dense_rows(problem.depth, x=problem.x)
        self.dtype = self.working_type(problem.x.slot)
        self.inputs = retyped(self.inputs, self.dtype, problem.x.slot)
        self.outputs = retyped(self.outputs, self.dtype)
        self.rows = problem.rows
        self.columns = sum(problem.widths)
        # For each output, how many of the packed rows it takes.
        self.spans = (self.columns,) if problem.gated else problem.widths
        self.rotations = {rotation.out.slot: rotation for rotation in problem.rotations}
        self.pitch = products.padded_depth(problem.depth)
        self.integers = IntegerProduct.of(problem, self.requested_precision)
        if self.integers and self.integers.rule == "by_row":
            self.precision = "int8"
        self.nibbles = self.integers is not None and self.integers.stored.bits == 4
        self.rounds_rows = self.integers is not None and self.integers.rule is not None
        self.widens = self.integers is not None and not self.integers.in_int8
        self.short_runs = self.integers is not None and self.integers.has_short_runs
        self.operand_type = self.dtype if self.integers is None or self.widens else INT8
        self.mode = self.arithmetic(self.operand_type)
        stored = INT8 if self.integers else self.dtype
        self.packed = {"weight": Tensor(stored, (self.columns, self.pitch >> self.nibbles))}
        if self.integers:
            self.packed |= self.integers.tensors(self.columns)
        if problem.has_bias:
            self.packed["bias"] = Tensor(FP32, (self.columns,))
        self.weights = tuple(self.packed.values())

    def pack(self, weights: Weights) -> tuple[Array, ...]:
        problem = self.problem
        packed = {
            name: np.zeros([evaluate(size, {}) for size in tensor.shape], tensor.dtype)
            for name, tensor in self.packed.items()
        }
        for i, end in enumerate(accumulate(problem.widths)):
            # A gate and its value are neighbours, so one thread holds both. So is a rotary pair.
            place = slice(i, None, 2) if problem.gated else slice(end - problem.widths[i], end)
            order = _paired_columns(self.rotations[i]) if i in self.rotations else slice(None)
            derived = self.integers.arrays(problem, weights, i) if self.integers else {}
            for name, target in packed.items():
                array = (derived[name] if name in derived else weights[f"{name}{i}"])[..., order]
                if name == "weight":
                    products.pack_matrix(target[place], array, self.arithmetic(target.dtype))
                else:
                    target[..., place] = array
        return tuple(packed.values())

    def _largest_tile(self) -> int:
        problem = self.problem
        x_is_aligned = aligned(self.dtype, problem.x.offset, problem.x.strides[0], problem.depth)
        if self.short_runs or not (x_is_aligned or self.rounds_rows):
            return products.TILE_OF_SCALAR_LOADS
        extras = self.rotations or problem.saves_preactivation or any(problem.product_grids)
        if extras or self.integers or not self._x_suits_tma:
            return products.TILE_BESIDE_EPILOGUE
        return products.LARGEST_TILE

    def configs(self, rows: int | None) -> list[Config]:
        tiles = products.tile_configs(
            self.limits,
            self.operand_type,
            self.mode,
            rows,
            *self.spans,
            fewest_rows=self.fewest_rows(rows),
            split_over=self.problem.depth,
            most_k=_STEP_OF_SHORT_RUNS if self.short_runs else self.pitch & -self.pitch,
            most_results=self._largest_tile(),
        )
        streams = self.widens and self.mode != "exact" and not self.short_runs
        if streams and tiles[0]["block_m"] < 64:
            tiles.insert(0, products.streaming(tiles[0], self.problem.depth))
        forms = [self._forms(tile) for tile in tiles]
        return [*forms[0], *(each[0] for each in forms[1:])][:_MOST_CONFIGS]

    def _forms(self, tile: Config) -> list[Config]:
        """The kernels that can work in this tile, the likeliest to win first."""
        plain = tile | {"persistent": 0, "specialized": 0}
        stored = tile["block_m"] * tile["block_n"] // (2 if self._in_halves(tile) else 1)
        staging = stored * self.dtype.itemsize
        stages = min(4, products.stages_that_fit(tile, self.operand_type, self.limits, staging))
        if tile["block_n"] < 128 or stages < 3 or not (tile["tma"] and self._all_suit_tma):
            return [plain]
        persistent = [plain | {"persistent": 1, "stages": stages}]
        if self.limits.specializes_warps:
            persistent.append(persistent[0] | {"specialized": 1})
        # Two plain blocks on a multiprocessor hide each other's epilogue, if two fit.
        alone = products.stages_that_fit(tile, self.operand_type, self.limits) < 2 * tile["stages"]
        return [*persistent, plain] if alone else [plain, *persistent]

    def _in_halves(self, config: Config) -> bool:
        """Whether the epilogue takes half a tile at a time, to save registers and shared memory."""
        return config["block_n"] > 128 or (config["block_m"] > 64 and bool(self.rotations))

    @property
    def _x_suits_tma(self) -> bool:
        """A descriptor's rows start on 16 bytes, and do not overlap."""
        if self.rounds_rows:  # the product reads those from the workspace
            return True
        x = self.problem.x
        apart = never_negative(x.strides[0] - self.problem.depth)
        return apart and aligned(self.dtype, x.offset, x.strides[0])

    @property
    def _all_suit_tma(self) -> bool:
        dense = not self.rotations and aligned(self.dtype, *self.problem.widths)
        return dense and self._x_suits_tma and not self.widens

    def _x(self, config: Config) -> Descriptor:
        x = self.problem.x
        return Descriptor(
            self.input(x.slot, x.offset),
            (self.rows, self.problem.depth),
            (x.strides[0], 1),
            (config["block_m"], config["block_k"]),
            rounds=self.mode == "tf32",
        )

    def _out(self, slot: int, width: int, config: Config) -> TritonArgument:
        if slot in self.rotations:
            return self.output(slot, self.rotations[slot].out.offset)
        if not config["persistent"]:
            return self.output(slot)
        stored = config["block_n"] >> self.problem.gated >> self._in_halves(config)
        block = (config["block_m"], stored)
        return Descriptor(self.output(slot), (self.rows, width), (width, 1), block)

    def _rotation(self, rotation: Rotation) -> TritonArgument:
        axes = Axes(rotation.batch, [rotation.cos, rotation.sin, rotation.out])
        return {
            "batch": axes.sizes,
            "cos": table(self, rotation.cos, axes),
            "sin": table(self, rotation.sin, axes),
            "out": {"batch": axes.strides(rotation.out), "head": offset(rotation.out.strides[-2])},
            "HEADS": rotation.heads,
            "HEAD": rotation.head_size,
            "PAIRS": rotation.pairs,
            "INTERLEAVED": rotation.interleaved,
        }

    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]:
        problem, widths = self.problem, self.problem.widths
        starts = list(accumulate(self.spans, initial=0))
        firsts = list(accumulate((-(-span // config["block_n"]) for span in self.spans), initial=0))
        packed = {name: self.weight(slot) for slot, name in enumerate(self.packed)}
        x, depth, integers, rounded = self._x(config), problem.depth, self.integers, None
        if integers and integers.rule:
            rounded = RoundedRows(
                x,
                integers.rule,
                self.operand_type,
                self.pitch,
                schedule,
                sums=integers.needs_row_sums,
            )
            yield from rounded.calls(schedule)
            x, depth = rounded.matrix, self.pitch
        grids = problem.product_grids
        arguments: dict[str, TritonArgument] = {
            "x": products.operand(x, bool(config["tma"]) and self._x_suits_tma),
            "weights": products.packed_weights(
                packed["weight"], self.columns, self.pitch, config, nibbles=self.nibbles
            ),
            "outputs": tuple(
                {
                    "data": self._out(i, widths[i], config),
                    "width": Count(widths[i], aligned=True),
                    "first_weight": Count(starts[i], aligned=True),
                    "first_tile": Count(firsts[i]),
                    "rotation": i in self.rotations and self._rotation(self.rotations[i]),
                }
                for i in range(len(self.spans))
            ),
            "rows": Count(self.rows),
            "column_tiles": Count(firsts[-1]),
            "depth": Count(depth, aligned=True),
            "epilogue": {
                "scaling": integers.scaling(packed, rounded) if integers else None,
                "grids": tuple(map(grid_argument, grids)) if any(grids) else None,
                "bias": packed.get("bias"),
                "columns": Count(self.columns, aligned=True),
                "saved": self._out(1, widths[0], config) if problem.saves_preactivation else None,
                "ACTIVATION": problem.activation,
                "SCALED": integers is not None,  # Triton can't compare that record with None
                "GATED": problem.gated,
                "HALVES": self._in_halves(config),
            },
            "tile": products.tile_constants(config, self.mode, self.limits, nibbles=self.nibbles),
        }
        tiles = ceil_div(self.rows, config["block_m"]) * firsts[-1]
        warps, stages = config["warps"], config["stages"]
        if config["persistent"]:
            arguments["SPECIALIZED"] = bool(config["specialized"])
            grid = (minimum(tiles, self.limits.multiprocessors),)
            yield TritonCall("linear.persistent_linear", grid, arguments, warps, stages)
        else:
            sums = INT32 if self.mode == "int8" else FP32
            splits, splitting = products.split_depth(tiles, config, schedule, self.limits, sums)
            arguments |= {
                "widening": (
                    integers.widening(packed, self.columns, config["block_k"]) if integers else None
                ),
                "RAGGED": depth % config["block_k"] != 0,
                "splitting": splitting,
            }
            yield TritonCall("linear.linear", (tiles, splits), arguments, warps, stages)

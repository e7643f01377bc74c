"""Matrix products of one input with constant weights, and their epilogues."""

from dataclasses import dataclass

from fuseline_kernels.extents import Extent, Shape
from fuseline_kernels.problems.functions import FUNCTIONS, Activation
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.problems.quantisation import Grid, RowRounding, rounded_rows
from fuseline_kernels.problems.rotary import rotated
from fuseline_kernels.problems.weight_formats import IntegerFormat, WeightFormat
from fuseline_kernels.tensors import Array, Sizes, View


@dataclass(frozen=True, kw_only=True)
class Rotation:
    """A rotary embedding of the output that `out` names, as `Rotary` defines it."""

    batch: Shape  # the product's rows; all the heads of one share its entries of the tables
    heads: int
    head_size: int  # even
    pairs: int
    interleaved: bool
    cos: View  # over (*batch, 2, pairs); so is `sin`
    sin: View
    out: View  # over (*batch, heads, head_size), with stride 1 along the head

    def apply(self, rows: Array, inputs: list[Array], outputs: list[Array], sizes: Sizes) -> None:
        out = self.out.over(outputs, (*self.batch, self.heads, self.head_size), sizes)
        cos, sin = (
            view.over(inputs, (*self.batch, 2, self.pairs), sizes)[..., None, :, :]
            for view in (self.cos, self.sin)
        )
        out[...] = rotated(rows.reshape(out.shape), cos, sin, self.interleaved)


@dataclass(frozen=True, kw_only=True)
class Linear(Problem):
    """Output i is activation(x @ weight{i} + bias{i}): `rows` dense rows of `widths[i]`.

    With `gated` there are two equal widths and one output: the activation of the first product
    times the second. With `saves_preactivation` there is one width, and a second output holds
    the activation's argument. With neither, `rotations` may turn some of the outputs.

    With `integers`, weight{i} holds a quantised matrix, which has scale{i} and perhaps
    zero_point{i} beside it. Where the rows are rounded too, the sums of integers are exact.
    """

    x: View  # over (rows, depth), with stride 1 along the depth
    rows: Extent
    depth: int
    widths: tuple[int, ...]
    has_bias: bool = False
    activation: Activation = "identity"
    gated: bool = False
    saves_preactivation: bool = False
    weight_format: WeightFormat = "fp32"
    rotations: tuple[Rotation, ...] = ()
    integers: IntegerFormat | None = None
    row_rounding: RowRounding = None  # only with `integers`
    # Empty, or for each width the grid, if any, that its product is rounded to before the bias.
    product_grids: tuple[Grid | None, ...] = ()

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for i, width in enumerate(self.widths):
            shapes[f"weight{i}"] = (self.depth, width)
            if self.integers:
                beside = self.integers.shapes(self.depth, width)
                shapes |= {f"{name}{i}": shape for name, shape in beside.items()}
            if self.has_bias:
                shapes[f"bias{i}"] = (width,)
        return shapes

    def matrix(self, weights: Weights, i: int) -> Array:
        """Matrix i as floats, however it is stored."""
        stored = weights[f"weight{i}"]
        if self.integers is None:
            return stored
        return self.integers.dequantised(
            stored, weights[f"scale{i}"], weights.get(f"zero_point{i}")
        )

    def compute(
        self, inputs: list[Array], weights: Weights, outputs: list[Array], sizes: Sizes
    ) -> None:
        x = self.x.over(inputs, (self.rows, self.depth), sizes).astype(float)
        activate = FUNCTIONS[self.activation]
        if self.integers:
            x = rounded_rows(x, self.row_rounding, self.integers.block)
        products = [x @ self.matrix(weights, i) for i in range(len(self.widths))]
        for i, grid in enumerate(self.product_grids):
            products[i] = grid.rounded(products[i]) if grid else products[i]
        sums = [product + weights.get(f"bias{i}", 0) for i, product in enumerate(products)]
        results = [activate(sums[0]) * sums[1]] if self.gated else list(map(activate, sums))
        if self.saves_preactivation:
            results.append(sums[0])
        for output, result in zip(outputs, results, strict=True):
            output[...] = result.reshape(output.shape)
        for rotation in self.rotations:
            rotation.apply(results[rotation.out.slot], inputs, outputs, sizes)

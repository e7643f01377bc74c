"""Quantises floats to 8 bits: a product's activations, and results where the model asks for it."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fuseline_kernels import hadamard
from fuseline_kernels.cuda.kernels.masks import INFINITY

_STAGES = tl.constexpr(hadamard.BLOCK.bit_length() - 1)
_NORMALISER = tl.constexpr(hadamard.BLOCK**-0.5)


@triton.jit
def steps_on_grid(x: tl.tensor, grid: tl.tuple) -> tl.tensor:
    """Quantises x. It divides, as QuantizeLinear does: a reciprocal would misround some ties."""
    scale, lowest, highest = grid
    x, scale = tl.broadcast(x, scale)
    steps = tl.maximum(libdevice.rint(tl.div_rn(x, scale)), lowest, tl.PropagateNan.ALL)
    return tl.minimum(steps, highest, tl.PropagateNan.ALL)


@triton.jit
def _load(x: tl.tuple, row: tl.tensor, start: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Loads a tile, with zeros outside the matrix. Every quantisation grid includes 0."""
    column = (start + tl.arange(0, COLUMNS))[None, :]
    at = x.data + row.to(tl.int64)[:, None] * x.stride + column
    return tl.load(at, (row < x.rows)[:, None] & (column < x.depth), 0.0).to(tl.float32)


@triton.jit
def _rotated(x: tl.tensor) -> tl.tensor:
    """Each block of a row times `hadamard.rotation()`: its signs, and then its butterflies."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    column = tl.arange(0, COLUMNS)[None, :]
    turns = column & column >> 3
    x *= tl.where((turns ^ turns >> 1 ^ turns >> 2) & 1 == 1, -_NORMALISER, _NORMALISER)
    second = tl.arange(0, 2)[None, :, None] == 1
    for stage in tl.static_range(_STAGES):
        pairs = tl.reshape(x, (ROWS * COLUMNS >> stage + 1, 2, 1 << stage))
        sums = tl.sum(pairs, 1, keep_dims=True)
        x = tl.reshape(tl.where(second, sums - 2.0 * pairs, sums), (ROWS, COLUMNS))
    return x


@triton.jit
def find_range(x: tl.tuple, ranges: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """Each block leaves the least and the greatest of its rows, and `round_rows` joins those."""
    low, high = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for row_tile in range(tl.program_id(0), tl.cdiv(x.rows, ROWS), tl.num_programs(0)):
        for start in range(0, x.depth, COLUMNS):
            values = _load(x, row_tile * ROWS + tl.arange(0, ROWS), start, COLUMNS)
            low, high = tl.minimum(low, values), tl.maximum(high, values)
    tl.store(ranges + 2 * tl.program_id(0), tl.min(low))
    tl.store(ranges + 2 * tl.program_id(0) + 1, tl.max(high))


@triton.jit
def _spanning_grid(ranges: tl.tuple) -> tl.tuple:
    """The scale and the range that DynamicQuantizeLinear would choose."""
    part = tl.arange(0, ranges.MOST)
    low = tl.min(tl.load(ranges.data + 2 * part, part < ranges.parts, 0.0))
    high = tl.max(tl.load(ranges.data + 2 * part + 1, part < ranges.parts, 0.0))
    scale = tl.where(high > low, tl.div_rn(high - low, 255.0), 1.0)
    zero_point = libdevice.rint(tl.clamp(tl.div_rn(-low, scale), 0.0, 255.0))
    return scale, -zero_point, 255.0 - zero_point


@triton.jit
def _largest(values: tl.tensor) -> tl.tensor:
    """Each row's largest magnitude. NaN counts as infinite, and so spoils just its row."""
    return tl.max(tl.where(values == values, tl.abs(values), INFINITY), 1)


@triton.jit
def _store(
    out: tl.tuple, steps: tl.tensor, row: tl.tensor, rows: tl.tensor, start: tl.tensor
) -> None:
    column = (start + tl.arange(0, steps.shape[1]))[None, :]
    at = out.data + row.to(tl.int64)[:, None] * out.pitch + column
    tl.store(at, steps.to(out.data.dtype.element_ty), (row < rows)[:, None] & (column < out.pitch))


@triton.jit
def _steps_to_127(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    inverse = tl.where(scale > 0, 1.0 / scale, 0.0)[:, None]
    return tl.clamp(libdevice.rint(values * inverse), -127.0, 127.0)


@triton.jit
def rotate_rows(
    x: tl.tuple, out: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WHOLE: tl.constexpr
) -> None:
    """Writes the rotated rows in int8, each with the scale that takes its largest to 127.

    A row that is not `WHOLE` in the registers is read and rotated twice.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if WHOLE:
        values = _rotated(_load(x, row, 0, COLUMNS))
        scale = _largest(values) / 127.0
        _store(out, _steps_to_127(values, scale), row, x.rows, 0)
    else:
        largest = tl.zeros((ROWS,), tl.float32)
        for start in range(0, x.depth, COLUMNS):
            largest = tl.maximum(largest, _largest(_rotated(_load(x, row, start, COLUMNS))))
        scale = largest / 127.0
        for start in range(0, out.pitch, COLUMNS):
            steps = _steps_to_127(_rotated(_load(x, row, start, COLUMNS)), scale)
            _store(out, steps, row, x.rows, start)
    tl.store(out.scales + row, scale, row < x.rows)


@triton.jit
def round_rows(
    x: tl.tuple, rule: tl.tuple, out: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Writes rows whose elements stand for (element + shift) * scale, and each row's sum."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if rule.KIND == "by_tensor":
        scale, lowest, highest = _spanning_grid(rule.ranges)
    else:
        scale, lowest, highest = rule.grid
    # Tensor cores take signed bytes. Floats hold the steps as they are.
    shift = lowest + 128.0 if out.data.dtype.element_ty == tl.int8 else 0.0
    sums = tl.zeros((ROWS, COLUMNS), tl.int32)
    for start in range(0, out.pitch, COLUMNS):
        values, column = _load(x, row, start, COLUMNS), (start + tl.arange(0, COLUMNS))[None, :]
        steps = steps_on_grid(values, (scale, lowest, highest)) - shift
        steps = tl.where(column < x.depth, steps, 0.0)
        _store(out, steps, row, x.rows, start)
        sums += steps.to(tl.int32)
    tl.store(out.scales + row, scale, row < x.rows)
    if out.shifts is not None:
        tl.store(out.shifts + row, tl.cast(shift, tl.int32), row < x.rows)
    if out.sums is not None:
        tl.store(out.sums + row, tl.sum(sums, 1), row < x.rows)

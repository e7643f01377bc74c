"""Linear layers. A tile of columns belongs to one output, whatever the outputs' widths."""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.functions import unary
from fuseline_kernels.cuda.kernels.gemm import gated, grouped_tile, multiply, open_rows, store_tile


@triton.jit
def _output_of(column_tile: tl.tensor, outputs: tl.tuple, N: tl.constexpr) -> tl.tuple:
    """The output, its width, the tile's number within it, and the tile's first packed row."""
    out, width, within, first_weight = outputs[0].data, outputs[0].width, column_tile, 0
    for i in tl.static_range(1, len(outputs)):
        reached = column_tile >= outputs[i].first_tile
        out = tl.where(reached, outputs[i].data, out)
        width = tl.where(reached, outputs[i].width, width)
        within = tl.where(reached, column_tile - outputs[i].first_tile, within)
        first_weight = tl.where(reached, outputs[i].first_weight, first_weight)
    return out, width, within, first_weight + within * N


@triton.jit
def _finish(
    total: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    column_tile: tl.tensor,
    outputs: tl.tuple,
    epilogue: tl.tuple,
) -> None:
    N: tl.constexpr = total.shape[1]
    out, width, within, first_weight = _output_of(column_tile, outputs, N)
    if epilogue.bias is not None:
        column = tl.arange(0, N)
        inside = within * N + column < (2 * width if epilogue.GATED else width)
        total += tl.load(epilogue.bias + first_weight + column, inside, 0.0)[None, :]
    if epilogue.saved is not None:
        store_tile(epilogue.saved, total, row, row < rows, within, width)
    if epilogue.GATED:
        store_tile(out, gated(total, epilogue.ACTIVATION), row, row < rows, within, width)
    else:
        store_tile(out, unary(total, epilogue.ACTIVATION), row, row < rows, within, width)


@triton.jit
def linear(
    x: tl.tensor,
    stride: tl.tensor,
    depth: tl.tensor,
    weights: tl.tensor,
    columns: tl.tensor,
    pitch: tl.tensor,
    X_BY_TMA: tl.constexpr,
    RAGGED: tl.constexpr,
    partials: tl.tensor,
    outputs: tl.tuple,
    rows: tl.tensor,
    column_tiles: tl.tensor,
    epilogue: tl.tuple,
    tile: tl.tuple,
) -> None:
    """With `partials`, the grid's second axis splits the depth, and `join_splits` follows."""
    row_tile, column_tile = grouped_tile(tl.cdiv(rows, tile.M), column_tiles)
    first_row = row_tile * tile.M
    first_weight = _output_of(column_tile, outputs, tile.N)[3]
    start, stop = 0, tl.cdiv(depth, tile.K)
    if partials is not None:
        steps = tl.cdiv(stop, tl.num_programs(1))
        start = tl.program_id(1) * steps
        stop = tl.minimum(start + steps, stop)
    a = open_rows(x, first_row, rows, depth, stride, tile.M, tile.K, X_BY_TMA)
    b = open_rows(weights, first_weight, columns, pitch, pitch, tile.N, tile.K, tile.TMA)
    total = multiply(
        a, first_row, b, first_weight, start, stop, depth if RAGGED else None, X_BY_TMA, tile
    )
    row = first_row + tl.arange(0, tile.M)
    if partials is None:
        _finish(total, row, rows, column_tile, outputs, epilogue)
    else:
        slot = row.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
        store_tile(partials, total, slot, row < rows, column_tile, column_tiles * tile.N)


@triton.jit
def join_splits(
    splits: tl.tensor,
    partials: tl.tensor,
    outputs: tl.tuple,
    rows: tl.tensor,
    column_tiles: tl.tensor,
    epilogue: tl.tuple,
    tile: tl.tuple,
) -> None:
    """Adds the splits in their order, so the same input always gives the same bits."""
    row = tl.program_id(0) // column_tiles * tile.M + tl.arange(0, tile.M)
    column_tile = tl.program_id(0) % column_tiles
    column = column_tile * tile.N + tl.arange(0, tile.N)
    total = tl.zeros((tile.M, tile.N), tl.float32)
    for split in range(splits):
        start = (row.to(tl.int64) * splits + split) * (column_tiles * tile.N)
        total += tl.load(partials + start[:, None] + column[None, :], (row < rows)[:, None], 0.0)
    _finish(total, row, rows, column_tile, outputs, epilogue)

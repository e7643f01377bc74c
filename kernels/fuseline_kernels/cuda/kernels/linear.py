"""Linear layers. A tile of columns belongs to one output, whatever the outputs' widths."""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.functions import unary
from fuseline_kernels.cuda.kernels.gemm import (
    gated,
    grouped_tile,
    joined,
    multiply,
    open_rows,
    own_steps,
    store_tile,
)
from fuseline_kernels.cuda.kernels.integers import rescaled
from fuseline_kernels.cuda.kernels.rotary import store_rotated
from fuseline_kernels.cuda.kernels.rounding import steps_on_grid


@triton.jit
def _place(
    index: tl.tensor, rows: tl.tensor, column_tiles: tl.tensor, outputs: tl.tuple, tile: tl.tuple
) -> tl.tuple:
    """A tile's first row, its output, its first column there, and its first packed row."""
    row_tile, column_tile = grouped_tile(index, tl.cdiv(rows, tile.M), column_tiles)
    output, within, first_weight = 0, column_tile, 0
    for i in tl.static_range(1, len(outputs)):
        reached = column_tile >= outputs[i].first_tile
        output = tl.where(reached, i, output)
        within = tl.where(reached, column_tile - outputs[i].first_tile, within)
        first_weight = tl.where(reached, outputs[i].first_weight, first_weight)
    return row_tile * tile.M, output, within * tile.N, first_weight + within * tile.N


@triton.jit
def _store(
    out: tl.tensor,
    values: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    width: tl.tensor,
) -> None:
    if isinstance(out, tl.tensor_descriptor):
        out.store([first_row, first_column], values.to(out.dtype))
    else:
        row = first_row + tl.arange(0, values.shape[0])
        store_tile(out, values, row, row < rows, first_column, width)


@triton.jit
def _on_grids(total: tl.tensor, grids: tl.tuple, matrix: tl.tensor) -> tl.tensor:
    """`matrix` says whose grid each column takes. One with a scale of 0 changes nothing."""
    scale, lowest, highest = grids[0]
    for i in tl.static_range(1, len(grids)):
        scale = tl.where(matrix == i, grids[i].scale, scale)
        lowest = tl.where(matrix == i, grids[i].lowest, lowest)
        highest = tl.where(matrix == i, grids[i].highest, highest)
    return tl.where(scale != 0, steps_on_grid(total, (scale, lowest, highest)) * scale, total)


@triton.jit
def _finish_part(
    total: tl.tensor,
    skipped: tl.constexpr,
    place: tl.tuple,
    rows: tl.tensor,
    outputs: tl.tuple,
    epilogue: tl.tuple,
) -> None:
    """`total` holds the columns of the tile at `place` that follow the `skipped` ones."""
    first_row, output, first_column, first_weight = place
    first_column += skipped
    column = first_weight + skipped + tl.arange(0, total.shape[1])
    if epilogue.SCALED:
        row = tl.minimum(first_row + tl.arange(0, total.shape[0]), rows - 1)
        total = rescaled(total, epilogue.scaling, row, column, column < epilogue.columns)
    if epilogue.grids is not None:
        total = _on_grids(total, epilogue.grids, column[None, :] % 2 if epilogue.GATED else output)
    if epilogue.bias is not None:
        total += tl.load(epilogue.bias + column, column < epilogue.columns, 0.0)[None, :]
    if epilogue.saved is not None:
        _store(epilogue.saved, total, first_row, rows, first_column, outputs[0].width)
    if epilogue.GATED:
        values = gated(total, epilogue.ACTIVATION)
        first_column //= 2
    else:
        values = unary(total, epilogue.ACTIVATION)
    # Plain outputs share one store. Triton can't flatten a loop that has a store for each.
    out, width, plain = outputs[0].data, outputs[0].width, True
    for i in tl.static_range(len(outputs)):
        if outputs[i].rotation is not False:  # Triton's `len` fails on a tuple with None in it
            plain &= output != i
            if output == i:
                store_rotated(
                    outputs[i], outputs[i].rotation, values, first_row, rows, first_column
                )
        elif i > 0 and output == i:
            out, width = outputs[i].data, outputs[i].width
    if plain:
        _store(out, values, first_row, rows, first_column, width)


@triton.jit
def _finish(
    total: tl.tensor, place: tl.tuple, rows: tl.tensor, outputs: tl.tuple, epilogue: tl.tuple
) -> None:
    if epilogue.HALVES:
        HALF: tl.constexpr = total.shape[1] // 2
        left, right = tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, HALF)), (0, 2, 1)))
        _finish_part(left, 0, place, rows, outputs, epilogue)
        _finish_part(right, HALF, place, rows, outputs, epilogue)
    else:
        _finish_part(total, 0, place, rows, outputs, epilogue)


@triton.jit
def linear(
    x: tl.tuple,
    weights: tl.tuple,
    outputs: tl.tuple,
    rows: tl.tensor,
    column_tiles: tl.tensor,
    depth: tl.tensor,
    epilogue: tl.tuple,
    tile: tl.tuple,
    widening: tl.tuple,
    RAGGED: tl.constexpr,
    splitting: tl.tuple,
) -> None:
    """Each block computes one tile or, with `splitting`, a part of the depth of one."""
    place = _place(tl.program_id(0), rows, column_tiles, outputs, tile)
    start, steps = own_steps(tl.cdiv(depth, tile.K), splitting)
    a, b = open_rows(x, place[0], tile.M), open_rows(weights, place[3], tile.N)
    end = depth if RAGGED else None
    total = multiply(a, place[0], b, place[3], start, steps, end, tile, widening)
    total, complete = joined(total, splitting)
    if complete:
        _finish(total, place, rows, outputs, epilogue)


@triton.jit
def persistent_linear(
    x: tl.tensor_descriptor,
    weights: tl.tensor_descriptor,
    outputs: tl.tuple,
    rows: tl.tensor,
    column_tiles: tl.tensor,
    depth: tl.tensor,
    epilogue: tl.tuple,
    tile: tl.tuple,
    SPECIALIZED: tl.constexpr,
) -> None:
    """Each block computes many tiles, and TMA loads the next one's operands as it stores the last.

    If `SPECIALIZED`, the loads, the products and the epilogue each have warps of their own.
    """
    first, blocks = tl.program_id(0), tl.num_programs(0)
    tiles = tl.cdiv(rows, tile.M) * column_tiles
    start, steps = own_steps(tl.cdiv(depth, tile.K), None)
    # The epilogue counts the tiles for itself: the loads run ahead of it, in another stage.
    finished = first - blocks
    for index in tl.range(first, tiles, blocks, flatten=True, warp_specialize=SPECIALIZED):
        place = _place(index, rows, column_tiles, outputs, tile)
        total = multiply(x, place[0], weights, place[3], start, steps, None, tile)
        finished += blocks
        _finish(total, _place(finished, rows, column_tiles, outputs, tile), rows, outputs, epilogue)

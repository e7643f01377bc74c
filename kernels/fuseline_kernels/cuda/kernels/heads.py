"""Where attention finds the tiles of one head. The kernel reads keys and values only by these."""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.gemm import rounded
from fuseline_kernels.cuda.kernels.indexing import locate
from fuseline_kernels.cuda.kernels.masks import Block


@triton.jit
def row_starts(
    matrix: tl.tuple, head: tl.tensor, batch: tl.tuple, row: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """The addresses of rows of Q or of the output."""
    offset = (row // GROUP).to(tl.int64) * matrix.row + (row % GROUP).to(tl.int64) * matrix.member
    return matrix.data + locate(head, batch, matrix.batch) + offset


@triton.jit
def query_tile(
    matrix: tl.tuple, block: Block, start: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The block's part of Q or of the output, from column `start`: addresses, and which exist."""
    row, column = block.first_row + tl.arange(0, ROWS), start + tl.arange(0, COLUMNS)[None, :]
    inside = (row < block.rows)[:, None]
    if matrix.WIDTH % COLUMNS != 0:
        inside &= column < matrix.WIDTH
    return row_starts(matrix, block.head, block.batch, row, block.GROUP)[:, None] + column, inside


@triton.jit
def find_head(matrix: tl.tuple, block: Block) -> tl.tensor:
    """The place of the block's head in K or V, for `load_keys`."""
    if matrix.TMA:
        place = block.head // matrix.heads, block.head % matrix.heads
    else:
        place = matrix.data + locate(block.head, block.batch, matrix.batch)
    return place


@triton.jit
def load_keys(
    matrix: tl.tuple,
    place: tl.tensor,
    block: Block,
    first_key: tl.tensor,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    tile: tl.tuple,
) -> tl.tensor:
    """A tile of K or V, from column `start`, ready for a product.

    Past the head's last key it is zeros. The memory there may hold NaN, and 0 * NaN is NaN.
    """
    if matrix.TMA:  # the keys are an axis of the tensor map, which also rounds to TF32
        keys = matrix.data.load([place[0], place[1], first_key, start]).reshape(tile.N, COLUMNS)
    else:
        key, column = tl.arange(0, tile.N)[:, None], start + tl.arange(0, COLUMNS)[None, :]
        inside = key < block.end_key - first_key
        if matrix.WIDTH % COLUMNS != 0:
            inside &= column < matrix.WIDTH
        corner = place + first_key.to(tl.int64) * matrix.row
        keys = tl.load(corner + (key.to(tl.int64) * matrix.row + column), inside, 0.0)
        keys = rounded(keys, tile)
    return keys

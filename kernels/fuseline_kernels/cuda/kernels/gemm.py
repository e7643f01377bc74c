"""The GEMM core. Both operands are rows along the depth: those of x, and the packed weights'."""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.functions import unary

_GROUP = tl.constexpr(8)


@triton.jit
def rounded(x: tl.tensor, tile: tl.tuple) -> tl.tensor:
    """Tensor cores truncate fp32 operands, which gives three times the error of rounding them."""
    if tile.TF32 and tile.CAPABILITY >= 90:  # one instruction, where the other takes three
        x = tl.inline_asm_elementwise("cvt.rn.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    elif tile.TF32:
        x = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return x


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, tile: tl.tuple) -> tl.tensor:
    return tl.dot(a, b, total, input_precision="tf32" if tile.TF32 else "ieee")


@triton.jit
def accumulate(total: tl.tensor, x: tl.tensor, weights: tl.tensor, tile: tl.tuple) -> tl.tensor:
    total = dot(rounded(x, tile), tl.trans(weights), total, tile)
    if tile.TF32 and tile.CAPABILITY == 90:
        # The rounded operand is in registers, and ptxas before 13.3 lets the next step overwrite
        # them while a wgmma still reads them. Using the sum makes this step wait for it.
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    return total


@triton.jit
def grouped_tile(row_tiles: tl.tensor, column_tiles: tl.tensor) -> tl.tuple:
    """This block's tile. Blocks that run together share rows and columns, which stay in L2."""
    block = tl.program_id(0)
    first = block // column_tiles // _GROUP * _GROUP
    height = tl.minimum(row_tiles - first, _GROUP)
    within = block - first * column_tiles
    return first + within % height, within // height


@triton.jit
def open_rows(
    data: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    K: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """A TMA descriptor, or the addresses of a tile's rows, with the last repeated past the end."""
    if TMA:
        source = tl.make_tensor_descriptor(data, [rows, depth], [stride, 1], [ROWS, K])
    else:
        source = data + tl.minimum(first + tl.arange(0, ROWS), rows - 1).to(tl.int64) * stride
    return source


@triton.jit
def load_rows(
    source: tl.tensor,
    first: tl.tensor,
    k: tl.tensor,
    depth: tl.tensor,
    K: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """Zeros past `depth`, which is None where no tile reaches past it."""
    if TMA:
        values = source.load([first, k])
    else:
        along = (k + tl.arange(0, K))[None, :]
        if depth is None:
            values = tl.load(source[:, None] + along)
        else:
            values = tl.load(source[:, None] + along, along < depth, 0.0)
    return values


@triton.jit
def multiply(
    x: tl.tensor,
    first_row: tl.tensor,
    weights: tl.tensor,
    first_weight: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    depth: tl.tensor,
    X_BY_TMA: tl.constexpr,
    tile: tl.tuple,
) -> tl.tensor:
    """One tile of the product over steps `start` to `stop`; the compiler pipelines the loads."""
    total = tl.zeros((tile.M, tile.N), tl.float32)
    # With a path around the loop, ptxas would wait for each TF32 wgmma before starting the next.
    tl.assume(start < stop)
    for step in range(start, stop):
        a = load_rows(x, first_row, step * tile.K, depth, tile.K, X_BY_TMA)
        b = load_rows(weights, first_weight, step * tile.K, None, tile.K, tile.TMA)
        total = accumulate(total, a, b, tile)
    return total


@triton.jit
def gated(total: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The activation of each even column times the next."""
    gate, value = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
    return unary(gate, ACTIVATION) * value


@triton.jit
def store_tile(
    out: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    column_tile: tl.tensor,
    width: tl.tensor,
) -> None:
    """Into those of the dense rows `row` that are `live`."""
    column = column_tile * values.shape[1] + tl.arange(0, values.shape[1])
    where = (out + row.to(tl.int64) * width)[:, None] + column[None, :]
    tl.store(where, values.to(out.dtype.element_ty), live[:, None] & (column < width)[None, :])

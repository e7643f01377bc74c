"""The GEMM core. Both operands are rows along the depth: those of x, and the packed weights'."""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.functions import unary
from fuseline_kernels.cuda.kernels.integers import unpacked, widened
from fuseline_kernels.cuda.kernels.splits import arrives_last
from fuseline_kernels.cuda.limits import DEPTH_STEP

_GROUP = tl.constexpr(8)
_DEPTH_STEP = tl.constexpr(DEPTH_STEP)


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
    SUM: tl.constexpr = tl.int32 if a.dtype == tl.int8 else tl.float32
    return tl.dot(a, b, total, input_precision="tf32" if tile.TF32 else "ieee", out_dtype=SUM)


@triton.jit
def awaited(total: tl.tensor, tile: tl.tuple) -> tl.tensor:
    """Waits for a product that has an operand in registers, and returns its accumulator.

    ptxas before 13.3 lets the next step overwrite those registers while a wgmma still reads them.
    Using the accumulator forces the wait.
    """
    if tile.CAPABILITY == 90:
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    return total


@triton.jit
def accumulate(total: tl.tensor, x: tl.tensor, weights: tl.tensor, tile: tl.tuple) -> tl.tensor:
    """Adds x times the weights, for an x loaded by pointer. Only TMA loads round to TF32."""
    total = dot(rounded(x, tile), tl.trans(weights), total, tile)
    return awaited(total, tile) if tile.TF32 else total


@triton.jit
def grouped_tile(index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tl.tuple:
    """Tiles of nearby indices run together, so they share rows and columns, which stay in L2."""
    first = index // column_tiles // _GROUP * _GROUP
    height = tl.minimum(row_tiles - first, _GROUP)
    within = index - first * column_tiles
    return first + within % height, within // height


@triton.jit
def open_rows(matrix: tl.tuple, first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A TMA descriptor, or the addresses of a tile's rows, with the last repeated past the end."""
    if isinstance(matrix, tl.tensor_descriptor):
        source = matrix
    else:
        row = tl.minimum(first + tl.arange(0, ROWS), matrix.rows - 1)
        source = matrix.data + row.to(tl.int64) * matrix.stride
    return source


@triton.jit
def load_rows(
    source: tl.tensor, first: tl.tensor, k: tl.tensor, depth: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """Loads a tile, with zeros past `depth`. That is None if no tile needs such a mask."""
    if isinstance(source, tl.tensor_descriptor):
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
    steps: tl.tensor,
    depth: tl.tensor,
    tile: tl.tuple,
    widening: tl.tuple = None,
) -> tl.tensor:
    """One tile of the product over `steps` from `start`; the compiler pipelines the loads.

    Integer weights multiply int8 rows directly. For float rows, `widening` dequantises them first.
    """
    total = tl.zeros((tile.M, tile.N), tl.int32 if tile.INT8 else tl.float32)
    pitch = None
    if depth is not None and tile.K > _DEPTH_STEP:  # the last tile may reach past the padding too
        pitch = tl.cdiv(depth, _DEPTH_STEP) * (_DEPTH_STEP // 2 if tile.NIBBLES else _DEPTH_STEP)
    for step in range(steps):
        k = (start + step) * tile.K
        a = load_rows(x, first_row, k, depth, tile.K)
        if tile.NIBBLES:
            b = unpacked(load_rows(weights, first_weight, k // 2, pitch, tile.K // 2))
        else:
            b = load_rows(weights, first_weight, k, pitch, tile.K)
        if b.dtype != a.dtype:
            b = rounded(widened(b, widening, first_weight, k).to(a.dtype), tile)
        if isinstance(x, tl.tensor_descriptor):
            total = dot(a, tl.trans(b), total, tile)
        else:
            total = accumulate(total, a, b, tile)
    return total


@triton.jit
def own_steps(steps: tl.tensor, splitting: tl.tuple) -> tl.tuple:
    """This block's first step along K, and its number of steps. `splitting` turns on split-K."""
    start = 0
    if splitting is not None:
        split, splits = tl.program_id(1), tl.num_programs(1)
        start = split * (steps // splits) + tl.minimum(split, steps % splits)
        steps = steps // splits + (split < steps % splits).to(tl.int32)
    # There is always a step. If the compiler can't tell, it leaves a path around the loop, and
    # ptxas then waits for each TF32 wgmma before it starts the next.
    return start, tl.maximum(steps, 1)


@triton.jit
def joined(total: tl.tensor, splitting: tl.tuple) -> tl.tuple:
    """The tile's sum over all steps, and whether this is the one block that has it.

    Whichever block that is, it adds the parts in their order, so the bits never vary.
    """
    complete = True
    if splitting is not None:
        M: tl.constexpr = total.shape[0]
        N: tl.constexpr = total.shape[1]
        splits = tl.num_programs(1)
        complete = splits == 1
        if splits > 1:
            element = tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]
            parts = splitting.parts + tl.program_id(0) * splits * (M * N) + element
            tl.store(parts + tl.program_id(1) * (M * N), total)
            complete = arrives_last(splitting.counters + tl.program_id(0), splitting.nonce, splits)
            if complete:
                whole = tl.zeros((M, N), total.dtype)
                for split in tl.range(splits, loop_unroll_factor=2):
                    whole += tl.load(parts + split * (M * N), cache_modifier=".cg")
                total = whole
    return total, complete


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
    first_column: tl.tensor,
    width: tl.tensor,
) -> None:
    """Stores a tile in the rows `row` of a dense matrix, skipping those that are not `live`."""
    column = first_column + tl.arange(0, values.shape[1])
    where = (out + row.to(tl.int64) * width)[:, None] + column[None, :]
    tl.store(where, values.to(out.dtype.element_ty), live[:, None] & (column < width)[None, :])

"""LayerNorm and RMSNorm, with the residual sum."""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.elementwise import evaluate


@triton.jit
def norm(
    x: tl.tensor,  # None if the formula gives the rows
    constants: tl.tuple,
    operands: tl.tuple,
    lookups: tl.tuple,
    steps: tl.tuple,
    STEPS: tl.constexpr,
    batch: tl.tuple,
    REGISTER: tl.constexpr,
    residual: tl.tensor,
    period: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    wide: tl.tensor,  # the result again, in fp32
    saved: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    at = row.to(tl.int64) * WIDTH + column
    if x is None:
        tile = (row, batch, column, column < WIDTH)
        registers = evaluate(constants, operands, lookups, steps, STEPS, tile, row < rows)
        values = tl.where(inside, registers[REGISTER], 0.0)
    else:
        values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if residual is not None:
        again = at if period is None else (row % period).to(tl.int64) * WIDTH + column
        values += tl.load(residual + again, inside, 0.0).to(tl.float32)
    if saved is not None:
        tl.store(saved + at, values.to(saved.dtype.element_ty), inside)
    if CENTRED:
        # The second round takes out the first mean's rounding error, which grows with the mean.
        for _ in tl.static_range(2):
            mean = tl.sum(values, 1, keep_dims=True) / WIDTH
            values = tl.where(column < WIDTH, values - mean, 0.0)
    variance = tl.sum(values * values, 1, keep_dims=True) / WIDTH
    values *= 1.0 / tl.sqrt_rn(variance + epsilon)
    values *= tl.load(scale + column, column < WIDTH, 0.0)
    if bias is not None:
        values += tl.load(bias + column, column < WIDTH, 0.0)
    tl.store(out + at, values.to(out.dtype.element_ty), inside)
    if wide is not None:
        tl.store(wide + at, values, inside)

"""A chain of functions over a tile of rows and columns, unrolled from its list of steps."""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.functions import binary, unary
from fuseline_kernels.cuda.kernels.indexing import locate


@triton.jit
def _read(
    operand: tl.tuple, row: tl.tensor, batch: tl.tuple, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    at = operand.data + locate(row, batch, operand.batch) + column * operand.column
    values = tl.load(at, inside, 0)
    return tl.where(values != 0, 1.0, 0.0) if operand.BOOLEAN else values.to(tl.float32)


@triton.jit
def _compute(step: tl.tuple, registers: tl.tuple) -> tl.tensor:
    x = registers[step.READS[0]]
    if len(step.READS) == 1:
        x = unary(x, step.FUNCTION)
    elif len(step.READS) == 2:
        x = binary(x, registers[step.READS[1]], step.FUNCTION)
    else:
        tl.static_assert(step.FUNCTION == "where", "unknown function")
        x = tl.where(x == 0, registers[step.READS[2]], registers[step.READS[1]])
    return x


@triton.jit
def elementwise(
    constants: tl.tuple,
    operands: tl.tuple,
    steps: tl.tuple,
    STEPS: tl.constexpr,  # their number: Triton's `len` fails on records that hold text
    results: tl.tuple,
    batch: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    column_tiles: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) // column_tiles * ROWS + tl.arange(0, ROWS))[:, None]
    first_column = (tl.program_id(0) % column_tiles).to(tl.int64) * COLUMNS
    column = (first_column + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows) & (column < columns)
    registers: tl.tuple = ()
    for i in tl.static_range(len(constants)):
        registers += (tl.broadcast_to(constants[i], (ROWS, COLUMNS)),)
    for i in tl.static_range(len(operands)):
        registers += (_read(operands[i], row, batch, column, inside),)
    for i in tl.static_range(STEPS):
        registers += (_compute(steps[i], registers),)
    at = row.to(tl.int64) * columns + column
    for i in tl.static_range(len(results)):
        out = results[i].data
        tl.store(out + at, registers[results[i].REGISTER].to(out.dtype.element_ty), inside)

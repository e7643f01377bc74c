"""A chain of functions over a tile of rows and columns, unrolled from its list of steps."""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.functions import binary, unary
from fuseline_kernels.cuda.kernels.indexing import locate


@triton.jit
def _held(x: tl.tensor, BOOLEAN: tl.constexpr) -> tl.tensor:
    """Converts to a register's type: int64 for integers, and fp32 for floats and booleans."""
    if BOOLEAN:
        x = tl.where(x != 0, 1.0, 0.0)
    elif x.dtype.is_int():
        x = x.to(tl.int64)
    else:
        x = x.to(tl.float32)
    return x


@triton.jit
def _read(operand: tl.tuple, tile: tl.tuple, moved: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """An operand that is constant along a row stays one column wide, so lookups by it vectorise."""
    row, batch, column, in_columns = tile
    at = locate(row, batch, operand.batch) + moved
    if operand.VARIES:
        at = at + column * operand.column
        wanted = wanted & in_columns
    if operand.RAMP:
        x = at + operand.start
    else:
        at, wanted = tl.broadcast(at, wanted)
        x = _held(tl.load(operand.start + at, wanted, 0), operand.BOOLEAN)
    return x


@triton.jit
def _look_up(lookup: tl.tuple, index: tl.tensor, tile: tl.tuple, in_rows: tl.tensor) -> tl.tensor:
    in_table = (index >= 0) & (index < lookup.rows)
    return _read(lookup.table, tile, index * lookup.stride, in_rows & in_table)


@triton.jit
def _unary(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "bool":
        x = tl.where(x == 0, 0.0, 1.0)
    elif FUNCTION == "int8":
        x = x.to(tl.int64).to(tl.int8).to(tl.int64)
    elif FUNCTION == "uint8":
        x = x.to(tl.int64) & 255
    elif FUNCTION == "int32":
        x = x.to(tl.int32).to(tl.int64)
    elif FUNCTION == "int64":
        x = x.to(tl.int64)
    elif FUNCTION == "float16":
        x = x.to(tl.float32).to(tl.float16).to(tl.float32)
    elif FUNCTION == "bfloat16":
        x = x.to(tl.float32).to(tl.bfloat16).to(tl.float32)
    elif FUNCTION == "float32":
        x = x.to(tl.float32)
    else:
        x = unary(x, FUNCTION)
    return x


@triton.jit
def _compute(step: tl.tuple, registers: tl.tuple) -> tl.tensor:
    x = registers[step.READS[0]]
    if len(step.READS) == 1:
        x = _unary(x, step.FUNCTION)
    elif len(step.READS) == 2:
        x, y = tl.broadcast(x, registers[step.READS[1]])
        x = binary(x, y, step.FUNCTION)
    else:
        tl.static_assert(step.FUNCTION == "where", "unknown function")
        x = tl.where(x == 0, registers[step.READS[2]], registers[step.READS[1]])
    return x


@triton.jit
def evaluate(
    constants: tl.tuple,
    operands: tl.tuple,
    lookups: tl.tuple,
    steps: tl.tuple,
    STEPS: tl.constexpr,
    tile: tl.tuple,
    in_rows: tl.tensor,
) -> tl.tuple:
    """Runs the steps, and returns all registers: constants, operands, then each step's result."""
    registers: tl.tuple = ()
    for i in tl.static_range(len(constants)):
        registers += (tl.broadcast_to(constants[i], (1, 1)),)
    for i in tl.static_range(len(operands)):
        registers += (_read(operands[i], tile, 0, in_rows),)
    for i in tl.static_range(STEPS):
        if steps[i].FUNCTION == "lookup":
            index = registers[steps[i].READS[0]]
            registers += (_look_up(lookups[steps[i].READS[1]], index, tile, in_rows),)
        else:
            registers += (_compute(steps[i], registers),)
    return registers


@triton.jit
def elementwise(
    constants: tl.tuple,
    operands: tl.tuple,
    lookups: tl.tuple,
    steps: tl.tuple,
    STEPS: tl.constexpr,  # their number: Triton's `len` fails on records that hold text
    batch: tl.tuple,
    results: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    column_tiles: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) // column_tiles * ROWS + tl.arange(0, ROWS))[:, None]
    first_column = (tl.program_id(0) % column_tiles).to(tl.int64) * COLUMNS
    column = (first_column + tl.arange(0, COLUMNS))[None, :]
    in_rows, in_columns = row < rows, column < columns
    tile = (row, batch, column, in_columns)
    registers = evaluate(constants, operands, lookups, steps, STEPS, tile, in_rows)
    at = row.to(tl.int64) * columns + column
    for i in tl.static_range(len(results)):
        out = results[i].data
        values = tl.broadcast_to(registers[results[i].REGISTER], (ROWS, COLUMNS))
        tl.store(out + at, values.to(out.dtype.element_ty), in_rows & in_columns)

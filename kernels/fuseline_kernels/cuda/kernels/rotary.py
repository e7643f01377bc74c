"""Rotary position embedding."""

import triton
import triton.language as tl

from fuseline_kernels.cuda.kernels.indexing import locate


@triton.jit
def _entries(
    table: tl.tuple, row: tl.tensor, batch: tl.tuple, pair: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    at = table.data + locate(row, batch, table.batch) + pair.to(tl.int64) * table.pair
    first, second = tl.load(at, inside, 0.0), tl.load(at + table.member, inside, 0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def rotary(
    x: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    out: tl.tuple,
    batch: tl.tuple,
    rows: tl.tensor,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
    REST_BLOCK: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    source = x.data + locate(row, batch, x.batch)
    target = out.data + locate(row, batch, out.batch)
    pair = tl.arange(0, PAIR_BLOCK)[None, :]
    inside = (row < rows) & (pair < PAIRS)
    if INTERLEAVED:
        element = tl.arange(0, 2 * PAIR_BLOCK)[None, :]
        paired = (row < rows) & (element < 2 * PAIRS)
        a, b = tl.split(tl.reshape(tl.load(source + element, paired, 0.0), (ROWS, PAIR_BLOCK, 2)))
    else:
        a, b = tl.load(source + pair, inside, 0.0), tl.load(source + PAIRS + pair, inside, 0.0)
    cos_a, cos_b = _entries(cos, row, batch, pair, inside)
    sin_a, sin_b = _entries(sin, row, batch, pair, inside)
    new_a = (a.to(tl.float32) * cos_a - b.to(tl.float32) * sin_a).to(a.dtype)
    new_b = (b.to(tl.float32) * cos_b + a.to(tl.float32) * sin_b).to(a.dtype)
    if INTERLEAVED:
        tl.store(target + element, tl.interleave(new_a, new_b), paired)
    else:
        tl.store(target + pair, new_a, inside)
        tl.store(target + PAIRS + pair, new_b, inside)
    if REST > 0:
        rest = 2 * PAIRS + tl.arange(0, REST_BLOCK)[None, :]
        copied = (row < rows) & (rest < 2 * PAIRS + REST)
        tl.store(target + rest, tl.load(source + rest, copied, 0.0), copied)


@triton.jit
def store_rotated(
    out: tl.tuple,
    turn: tl.tuple,
    values: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
) -> None:
    """Rotates and stores a tile of a product, whose columns hold each rotary pair side by side.

    The rest of a head comes in pairs too, which are not rotated: neighbours if `INTERLEAVED`, and
    otherwise one from each half of that rest.
    """
    M: tl.constexpr = values.shape[0]
    N: tl.constexpr = values.shape[1]
    HALF: tl.constexpr = turn.HEAD // 2
    row = (first_row + tl.arange(0, M))[:, None]
    number = (tl.multiple_of(first_column // 2, N // 2) + tl.arange(0, N // 2))[None, :]
    pair = number % HALF
    a, b = tl.split(tl.reshape(values, (M, N // 2, 2)))
    turned = (row < rows) & (pair < turn.PAIRS)
    cos_a, cos_b = _entries(turn.cos, row, turn.batch, pair, turned)
    sin_a, sin_b = _entries(turn.sin, row, turn.batch, pair, turned)
    new_a, new_b = a * cos_a - b * sin_a, b * cos_b + a * sin_b
    first, second = pair, pair + turn.PAIRS
    if turn.PAIRS < HALF:
        new_a, new_b = tl.where(turned, new_a, a), tl.where(turned, new_b, b)
        first = pair + tl.where(pair < turn.PAIRS, 0, turn.PAIRS)
        second = pair + tl.where(pair < turn.PAIRS, turn.PAIRS, HALF)

    target = out.data + locate(row, turn.batch, turn.out.batch)
    new_a, new_b = new_a.to(out.data.dtype.element_ty), new_b.to(out.data.dtype.element_ty)
    if turn.INTERLEAVED:
        column = (first_column + tl.arange(0, N))[None, :]
        target += (column // turn.HEAD).to(tl.int64) * turn.out.head + column % turn.HEAD
        tl.store(target, tl.interleave(new_a, new_b), (row < rows) & (column < out.width))
    else:
        target += (number // HALF).to(tl.int64) * turn.out.head
        inside = (row < rows) & (number < turn.HEADS * HALF)
        tl.store(target + first, new_a, inside)
        tl.store(target + second, new_b, inside)

"""Running sums of integers. Each block walks along one row."""

import triton
import triton.language as tl


@triton.jit
def scan(x: tl.tensor, out: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * length
    total = tl.zeros((1,), tl.int64)
    for first in range(0, length, BLOCK):
        column = first + tl.arange(0, BLOCK)
        values = tl.load(x + start + column, column < length, 0).to(tl.int64)
        sums = total + tl.cumsum(values, 0)
        tl.store(out + start + column, sums.to(out.dtype.element_ty), column < length)
        total += tl.sum(values, 0, keep_dims=True)

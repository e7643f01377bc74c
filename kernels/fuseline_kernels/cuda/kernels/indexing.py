"""From a flat index to an offset in a strided tensor."""

import triton
import triton.language as tl


@triton.jit
def locate(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Divides in 32 bits, which is several times as fast, and multiplies in 64."""
    offset = index.to(tl.int64) * 0
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        offset += (index % sizes[axis]).to(tl.int64) * strides[axis]
        index = index // sizes[axis]
    if len(sizes) > 0:
        offset += index.to(tl.int64) * strides[0]
    return offset

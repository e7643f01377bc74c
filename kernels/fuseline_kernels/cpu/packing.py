"""Lays weights out as native/cpu/kernels/projection.h reads them, for every instruction set."""

from collections.abc import Sequence

from fuseline_kernels.tensors import Array

STRIP = 48
PADDING = 16


def _padded(width: int) -> int:
    return -(-width // PADDING) * PADDING


def matrix_size(depth: int, width: int) -> int:
    return (depth + 1) * _padded(width)


def pack_matrices(matrices: Sequence[tuple[Array, Array | None]], zeros: Array) -> None:
    """Writes the strips of equal matrices in turn, each under its bias, into `zeros`."""
    depth, width = matrices[0][0].shape
    for first in range(0, width, STRIP):
        columns = min(STRIP, width - first)
        size = matrix_size(depth, columns)
        for weight, bias in matrices:
            strip = zeros[:size].reshape(depth + 1, -1)[:, :columns]
            strip[1:] = weight[:, first : first + columns]
            if bias is not None:
                strip[0] = bias[first : first + columns]
            zeros = zeros[size:]

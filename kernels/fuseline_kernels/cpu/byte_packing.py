"""Lays 8-bit weights out as native/cpu/kernels/bytes/layout.h describes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fuseline_kernels.hadamard import BLOCK, rotated_columns
from fuseline_kernels.tensors import Array

STEPS = 16  # in a block
STRIP = 16  # columns
LINE = 64  # bytes
HEADER_BYTES = 4 * LINE
UNSIGNED = 128  # what is added to a signed weight
SHORT_MAX = 32767

# The norm of half a block of a column, where sums are kept in 16 bits. A row's may then be 159, and
# with its finer scales both sides get about 28 steps for each standard deviation.
RUN_NORM = 206


@dataclass(frozen=True)
class ByteMatrix:
    """(integers - zero_points) * scales, with one of each for a column."""

    integers: Array  # int8, in whole blocks; the padding equals the zero points
    scales: Array
    zero_points: Array

    @classmethod
    def exact(cls, integers: Array, scales: Array, zero_points: Array) -> "ByteMatrix":
        padding = np.tile(zero_points.astype(np.int8), (-len(integers) % BLOCK, 1))
        return cls(np.vstack([integers.astype(np.int8), padding]), scales, zero_points)

    @classmethod
    def rotated(cls, matrix: Array, sums_pairs: bool) -> "ByteMatrix":
        columns = rotated_columns(matrix)
        peaks = np.maximum(np.abs(columns).max(0), np.float32(2**-100))
        with np.errstate(invalid="ignore"):  # a non-finite column gets a non-finite scale
            columns /= peaks
            steps = np.full_like(peaks, 127)
            if sums_pairs:
                halves = columns.reshape(len(columns) // (BLOCK // 2), BLOCK // 2, len(peaks))
                norms = np.sqrt(np.einsum("hkn,hkn->hn", halves, halves).max(0))
                steps = np.minimum(steps, RUN_NORM / np.maximum(norms, 1))
            columns *= steps
            integers = np.rint(columns, out=columns).astype(np.int8)
        return cls(integers, peaks / steps, np.zeros_like(peaks))

    def pack(self, bias: Array | None, zeros: Array) -> None:
        """Writes the strips into bytes."""
        depth, width = self.integers.shape
        count = -(-width // STRIP)
        strips = zeros[: matrix_bytes(depth, width)].reshape(count, HEADER_BYTES + depth * STRIP)

        points = self.zero_points.astype(np.int32)
        header = np.zeros((4, count * STRIP), np.int32)
        header[0, :width] = self.scales.astype(np.float32).view(np.int32)
        if bias is not None:
            header[1, :width] = bias.astype(np.float32).view(np.int32)
        header[2, :width] = points + UNSIGNED
        header[3, :width] = self.integers.sum(0, np.int32) - depth * points
        strips[:, :HEADER_BYTES].view(np.int32)[...] = (
            header.reshape(4, count, STRIP).swapaxes(0, 1).reshape(count, 4 * STRIP)
        )

        unsigned = np.zeros((depth, count * STRIP), np.uint8)
        unsigned[:, :width] = self.integers.view(np.uint8) ^ UNSIGNED
        terms = unsigned.reshape(depth // BLOCK, 4, STEPS, count, STRIP)
        steps = np.stack([terms[:, i] for i in range(4)], -1).view(np.uint32)
        strips[:, HEADER_BYTES:].view(np.uint32)[...] = np.moveaxis(steps, 2, 0).reshape(
            count, depth // 4 * STRIP
        )


def block_count(depth: int) -> int:
    return -(-depth // BLOCK)


def matrix_bytes(depth: int, width: int) -> int:
    return -(-width // STRIP) * (HEADER_BYTES + block_count(depth) * BLOCK * STRIP)


def limits_bytes(depth: int) -> int:
    return LINE * (1 + block_count(depth))


def tile_bytes(depth: int) -> int:
    """`RowTile::size`: a header, then each block's bytes, runs and outliers."""
    return 2 * LINE + block_count(depth) * (6 * BLOCK + STEPS * (56 + 6 * 12))


def pack_limits(matrices: Sequence[ByteMatrix], zeros: Array) -> None:
    """Writes the `Limits` of matrices that share their rows into bytes."""
    points = np.concatenate([each.zero_points for each in matrices])
    centre = round(float(points.mean())) if points.size else 0
    zeros[:4].view(np.int32)[0] = centre + UNSIGNED

    blocks = len(matrices[0].integers) // BLOCK
    trees = zeros[LINE : LINE * (1 + blocks)].view(np.uint16).reshape(blocks, STEPS, 2)
    for block, tree in enumerate(trees):
        terms = np.hstack([each.integers[block * BLOCK :][:BLOCK] for each in matrices])
        squares = np.square(terms.astype(np.int32) - centre).reshape(2, 2, STEPS, len(points))
        runs = squares[:, 0] + squares[:, 1]
        while (count := runs.shape[1] // 2) > 0:
            runs = runs[:, ::2] + runs[:, 1::2]
            allowed = SHORT_MAX**2 // runs.max(-1, initial=1)
            tree[count : 2 * count] = np.minimum(allowed, 2**16 - 2).T

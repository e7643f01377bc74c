"""The fixed rotation that `precision: int8` applies to both sides of a product before rounding.

It is orthogonal, so the product stays the same. It spreads an outlier over a block of the depth,
which leaves the values near enough to normal for one scale to suit them all.
"""

import numpy as np

from fuseline_kernels.tensors import Array

BLOCK = 64


def rotation() -> Array:
    """Sylvester's Hadamard matrix, normalised, with the signs of some of its rows flipped.

    Without those signs, a block's mean would all go to its first value. These spread it evenly.
    """
    i = np.arange(BLOCK)
    turns = np.bitwise_count(i[:, None] & i) + np.bitwise_count(i & (i >> 3))[:, None]
    return np.asarray((-1.0) ** turns / np.sqrt(BLOCK), np.float32)


def rotated_columns(matrix: Array) -> Array:
    """The weights for rows that were padded with zeros to whole blocks, each times `rotation()`."""
    depth, width = matrix.shape
    padded = np.zeros((depth + -depth % BLOCK, width), np.float32)
    padded[:depth] = matrix
    blocks = padded.reshape(len(padded) // BLOCK, BLOCK, width)
    return np.asarray(rotation().T @ blocks).reshape(padded.shape)

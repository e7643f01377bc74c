"""The spellings of quantised files, for a `Net`."""

import ml_dtypes
import numpy as np

MS = {"domain": "com.microsoft"}
FLOAT = np.float32


def stored(net, *shape, dtype=np.int8, scales=(), zero_point=True):
    """A weight's integers, scales and zero points.

    Signed 8-bit ones keep to 7 bits, for without VNNI ORT's own sums of larger ones saturate.
    """
    limits = ml_dtypes.iinfo(dtype)
    low, high = (-64, 63) if dtype == np.int8 else (int(limits.min), int(limits.max))
    integers = net.rng.integers(low, high + 1, shape).astype(dtype)
    scale = np.asarray(net.rng.uniform(0.5, 1, scales) / (high - low), FLOAT)
    zeros = np.asarray((low + high) // 2 + net.rng.integers(-2, 3, scales)).astype(dtype)
    return net.constant(integers), net.constant(scale), net.constant(zeros) if zero_point else None


def dynamic(net, rows, depth, width, **weight):
    """`rows` are the results of a DynamicQuantizeLinear."""
    (a, a_scale, a_zero), (b, b_scale, b_zero) = rows, stored(net, depth, width, **weight)
    return net.MatMulInteger(a, b, a_zero, b_zero).cast(FLOAT) * (a_scale * b_scale)


def quantised_rows(net, x):
    return net.DynamicQuantizeLinear(x, outputs=3)


def grid(scale, zero_point=3, dtype=np.int8):
    return np.array(scale, FLOAT), np.array(zero_point + 128 * (dtype == np.uint8), dtype)


def rounded(net, x, *numbers, **kind):
    given = grid(*numbers, **kind)
    return net.DequantizeLinear(net.QuantizeLinear(x, *given), *given)


def static(net, x, depth, width):
    return rounded(net, rounded(net, x, 0.03) @ weight(net, depth, width), 0.02)


def weight(net, *shape, **how):
    return net.DequantizeLinear(*stored(net, *shape, **how))


def by_block(net, x, depth, width, bits=4, block=32, zeros=None, more=(), **attributes):
    """`zeros` is "packed", "float" or None; `more` are the inputs after them."""
    blocks, rng = -(-depth // block), net.rng
    packed = rng.integers(0, 256, (width, blocks, block * bits // 8), np.uint8)
    scales = (rng.uniform(-1, 1, (width, blocks)) / 2**bits).astype(FLOAT)
    zero_points = {
        None: None,
        "packed": rng.integers(0, 256, (width, -(-blocks * bits // 8)), np.uint8),
        "float": rng.uniform(0, 2**bits, (width, blocks)).astype(FLOAT),
    }[zeros]
    sizes = {"K": depth, "N": width, "bits": bits, "block_size": block}
    return net.MatMulNBits(x, packed, scales, zero_points, *more, **sizes, **attributes, **MS)

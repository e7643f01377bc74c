"""Problems at the sizes of real models."""

import numpy as np

from benchmarks.conformance import cases, movement_cases
from benchmarks.conformance.cases import BOOL, I64, LOWEST, B, M, N, floats, linear
from benchmarks.conformance.cuda_cases import convolution, rotated_qkv
from benchmarks.conformance.cuda_quantised_cases import GRID, quantised
from fuseline_kernels.problems.attention import Bias, Hide, Sequences
from fuseline_kernels.problems.quantisation import Grid
from fuseline_kernels.tensors import Tensor, View

_KEYS, _SQUARE = View(3, (M, 0, 0, 0, 1)), View(3, (N * M, 0, 0, M, 1))
_PACKED = (Tensor(BOOL, (B, M)), Tensor(I64, (33,)))
_SHAPE = (B, N, 768)
_SILU_GATE = {"gated": True, "activation": "silu"}

REAL_SIZED = {
    "qkv": linear(4096, 4096, 1024, 1024, has_bias=True),
    "gelu": linear(768, 3072, has_bias=True, activation="gelu"),
    "gated": linear(576, 1536, 1536, **_SILU_GATE),
    "rotated-qkv": rotated_qkv(576, 9, 3, 64, 32),
    "dynamic-int8": quantised(
        768, 3072, zero_points="integer", row_rounding="by_tensor", has_bias=True, activation="gelu"
    ),
    "static-int8": quantised(384, 384, 384, 384, row_rounding=GRID, product_grids=(GRID,) * 3),
    "4-bit": quantised(4096, 4096, bits=4, block=32, zero_points="integer"),
    "8-bit-gated": quantised(576, 1536, 1536, block=16, zero_points="float", **_SILU_GATE),
    "norm-384": cases.norm(384, residual=(B, N), has_bias=True),
    "norm-16384": cases.norm(16384, centred=False, residual=(B, N), saves_sum=True),
    "attention-32": cases.attention(32, Bias(_KEYS), extra=(floats(B, M),)),
    "attention-64": cases.attention(64, Bias(_SQUARE), extra=(floats(B, N, M),)),
    "attention-128": cases.attention(
        128, Hide(_KEYS, M - N, LOWEST), extra=(Tensor(BOOL, (B, M)),), groups=4, zeroes_nan=True
    ),
    "attention-grids": cases.attention(
        32,
        Bias(_KEYS),
        extra=(floats(B, M),),
        score_grid=GRID,
        probability_grid=Grid(1 / 255, 0, 255),
    ),
    "attention-256": cases.attention(256, Hide(None, M - N, -np.inf)),
    "attention-packed": cases.attention(
        64, Hide(_KEYS, 0, LOWEST), extra=_PACKED, sequences=Sequences(4, 32, 512)
    ),
    "rotary": cases.rotary(128, 64, interleaved=False, halves=True),
    "routing": cases.routing(4096, 8, 2, renormalised=True),
    "experts": cases.experts(1024, 3584, 1024, 8, 2),
    "stem": convolution(3, 64, (7, 7), strides=(2, 2), pads=(3,) * 4, activation="relu"),
    "convolution": convolution(256, 256, (3, 3), True, pads=(1,) * 4, activation="relu"),
    "pointwise": convolution(1024, 256, (1, 1), activation="relu"),
    "embedding": movement_cases.embedding(30522, 384, 512),
    "appended": movement_cases.appended(768),
    "max-pooling": movement_cases.pooling("max", 64, 3, stride=2, pad=1),
    "global-pooling": movement_cases.pooling("mean", 2048),
    "scan": movement_cases.scan(),
    "mean": movement_cases.reduction("mean", 384),
    "preprocess": cases.preprocess((224, 224), "half_pixel"),
    "elementwise": cases.elementwise(
        _SHAPE,
        (floats(*_SHAPE), floats(768)),
        (View(0, cases.dense(_SHAPE)), View(1, (0, 0, 1))),
        [("add", 0, 1), ("tanh", 2), ("pow", 3, 1), ("div", 4, 3.0)],
    ),
}

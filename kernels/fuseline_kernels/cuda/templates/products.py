"""The host's side of the GEMM core: the format of its weights, and its tiles."""

from collections.abc import Mapping

import numpy as np

from fuseline_kernels.cuda.calls import TritonArgument
from fuseline_kernels.cuda.limits import DeviceLimits
from fuseline_kernels.cuda.templates.template import Config, ProductMode
from fuseline_kernels.support import Unavailable
from fuseline_kernels.tensors import Array, DType

DEPTH_STEP = 64  # packed rows are padded to this, which every block_k divides
LARGEST_TILE = 128 * 256
TILE_BESIDE_EPILOGUE = 128 * 128  # the largest that leaves room for erf, or for a residual
TILE_OF_SCALAR_LOADS = 64 * 64  # the largest where each element of x needs an address of its own
_MANY_ROWS = 16384  # stands for a bucket without a limit
_BARRIER_BYTES = 1024  # shared memory beside the tiles

# (block_m, block_n, warps), smallest first. These are the usual choices, and not yet measured.
_LADDER = ((16, 32, 2), (32, 32, 4), (64, 64, 4), (128, 64, 4), (128, 128, 8), (128, 256, 8))


def padded_depth(depth: int) -> int:
    if depth < 1:
        raise Unavailable("there is no CUDA kernel for a product over no elements")
    return -(-depth // DEPTH_STEP) * DEPTH_STEP


def round_to_tf32(values: Array) -> None:
    """In place, as cvt.rna does. Tensor cores would truncate, which triples the error."""
    bits = values.view(np.uint32)
    finite = np.isfinite(values)
    np.add(bits, 0x1000, out=bits, where=finite)
    np.bitwise_and(bits, 0xFFFFE000, out=bits, where=finite)


def pack_matrix(packed: Array, matrix: Array, arithmetic: ProductMode) -> None:
    """Writes a (depth, columns) matrix into zeroed rows, one for each column.

    TF32 tensor cores read no other order, and in this one a tile's edge needs no mask.
    """
    with np.errstate(over="ignore"):  # verification finds a weight that the type can not hold
        packed[:, : len(matrix)] = matrix.T
    if arithmetic == "tf32":
        round_to_tf32(packed)


def tile_constants(
    config: Config, arithmetic: ProductMode, limits: DeviceLimits
) -> Mapping[str, TritonArgument]:
    return {
        "M": config["block_m"],
        "N": config["block_n"],
        "K": config["block_k"],
        "TMA": bool(config["tma"]),
        "TF32": arithmetic == "tf32",
        "CAPABILITY": limits.capability,
    }


def _ladder(limits: DeviceLimits, arithmetic: ProductMode) -> tuple[tuple[int, int, int], ...]:
    if arithmetic == "exact":  # each thread holds its operands in registers too
        return _LADDER[:3]
    return _LADDER if arithmetic == "half" and limits.capability in (90, 100) else _LADDER[:-1]


def tile_configs(
    limits: DeviceLimits,
    dtype: DType,
    arithmetic: ProductMode,
    rows: int | None,
    columns: int,
    *,
    groups: int = 1,
    most_k: int = DEPTH_STEP,
    most_results: int = LARGEST_TILE,
) -> list[Config]:
    """For `groups` products of this size: the largest tile that fills the card, then others.

    `most_results` bounds the tile of a kernel that needs its registers for more than the product.
    """
    rows = _MANY_ROWS if rows is None else rows
    ladder = [tile for tile in _ladder(limits, arithmetic) if tile[0] * tile[1] <= most_results]

    def suits(block_m: int, block_n: int) -> bool:
        blocks = groups * -(-rows // block_m) * -(-columns // block_n)
        fills = 3 * blocks >= 2 * limits.multiprocessors
        return fills and block_m < 2 * rows and block_n < 2 * max(columns, 32)

    def config(block_m: int, block_n: int, warps: int) -> Config:
        # Rows of 128 bytes are the widest that one swizzle covers.
        block_k = min(16 if arithmetic == "exact" else 128 // dtype.itemsize, most_k)
        stage_bytes = (block_m + block_n) * block_k * dtype.itemsize
        stages = min(
            4 if block_m < 128 else 3, (limits.shared_bytes - _BARRIER_BYTES) // stage_bytes
        )
        # Making descriptors takes each block longer than a small tile's loads do.
        tma = limits.has_tma and arithmetic != "exact" and block_m >= 64
        return {
            "block_m": block_m,
            "block_n": block_n,
            "block_k": block_k,
            "warps": warps,
            "stages": stages,
            "tma": int(tma),
        }

    best = max((i for i, tile in enumerate(ladder) if suits(*tile[:2])), default=0)
    near = [i for i in (best, best - 1, best + 1) if 0 <= i < len(ladder)]
    configs = [config(*ladder[i]) for i in near]
    if configs[0]["tma"]:
        configs.append(configs[0] | {"tma": 0})
    return configs

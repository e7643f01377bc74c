"""The host's side of the GEMM core: the format of its weights, its operands and its tiles."""

from collections.abc import Mapping

import numpy as np

from fuseline_kernels.cuda.calls import Address, Count, Descriptor, Offset, TritonArgument
from fuseline_kernels.cuda.limits import DEPTH_STEP, DeviceLimits
from fuseline_kernels.cuda.templates.template import FP32, Config, ProductMode, Schedule
from fuseline_kernels.extents import Extent, floor_div, maximum, minimum
from fuseline_kernels.program import Nonce
from fuseline_kernels.support import Unavailable
from fuseline_kernels.tensors import Array, DType

LARGEST_TILE = 128 * 256
TILE_BESIDE_EPILOGUE = 128 * 128  # the largest that leaves room for erf, or for a residual
TILE_OF_SCALAR_LOADS = 64 * 64  # the largest where each element of x needs an address of its own
ROW_LIMITS = (16, 64, 256, 1024, 4096)  # the last bucket is tuned at the batch budget
_MANY_ROWS = 65536  # stands for a bucket without a limit
# One block reads all the parts of a split tile, so they are kept small and few.
_LARGEST_SPLIT_TILE, _MOST_SPLITS = 64 * 64, 8
_LEAST_SPLIT_DEPTH = 256  # a shorter run saves less than joining the parts costs
_BARRIER_BYTES = 1024  # shared memory beside the tiles
# For `streaming`: the depth of a step, and the blocks that share a multiprocessor.
_STREAMING_DEPTH, _STREAMING_BLOCKS = 128, 4

# (block_m, block_n, warps), smallest first. These are the usual choices, and not yet measured.
_LADDER = ((16, 32, 2), (32, 32, 4), (64, 64, 4), (128, 64, 4), (128, 128, 8), (128, 256, 8))


def padded_depth(depth: int) -> int:
    if depth < 1:
        raise Unavailable("there is no CUDA kernel for a matrix product whose inner dimension is 0")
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
    config: Config, arithmetic: ProductMode, limits: DeviceLimits, *, nibbles: bool = False
) -> Mapping[str, TritonArgument]:
    return {
        "M": config["block_m"],
        "N": config["block_n"],
        "K": config["block_k"],
        "TF32": arithmetic == "tf32",
        "INT8": arithmetic == "int8",
        "NIBBLES": nibbles,
        "CAPABILITY": limits.capability,
    }


def operand(matrix: Descriptor, by_tma: bool) -> TritonArgument:
    """A matrix as the core's `open_rows` takes it."""
    if by_tma:
        return matrix
    rows, stride = Count(matrix.shape[0]), Offset(matrix.strides[0])
    return {"data": matrix.start, "rows": rows, "stride": stride}


def packed_weights(
    start: Address, rows: int, pitch: int, config: Config, *, nibbles: bool = False
) -> TritonArgument:
    """With `nibbles`, each element holds two weights."""
    block, pitch = (config["block_n"], config["block_k"] >> nibbles), pitch >> nibbles
    return operand(Descriptor(start, (rows, pitch), (pitch, 1), block), bool(config["tma"]))


def split_depth(
    tiles: Extent, config: Config, schedule: Schedule, limits: DeviceLimits, sums: DType = FP32
) -> tuple[Extent, TritonArgument]:
    """How many blocks share each tile, and what the core's `joined` needs for that.

    The count follows each request's size: it is as many as there are multiprocessors to spare.
    Small tiles get these arguments even where they never split, so that one cubin serves both.
    """
    if config["block_m"] * config["block_n"] > _LARGEST_SPLIT_TILE:
        return 1, None
    most, room = config["splits"], limits.multiprocessors * config.get("resident", 1)
    splits = maximum(minimum(floor_div(room, maximum(tiles, 1)), most), 1)
    blocks = minimum(tiles * most, room) if most > 1 else 0
    return splits if most > 1 else 1, {
        "parts": schedule.allocate(sums, blocks, config["block_m"], config["block_n"]),
        "counters": schedule.allocate(np.dtype(np.int64), blocks),
        "nonce": Nonce(),
    }


def streaming(tile: Config, depth: int) -> Config:
    """Adapts a tile of few rows to quantised weights, where reading those takes most of the time.

    The usual step would take 16 bytes of each column of 4-bit weights, which is half a sector, and
    one block on each multiprocessor would keep too few bytes in flight to hide memory's latency.
    """
    block_k = min(_STREAMING_DEPTH, padded_depth(depth))
    deeper = {"block_k": block_k, "warps": 4, "stages": 3}
    return tile | deeper | {"splits": _most_splits(depth), "resident": _STREAMING_BLOCKS}


def _most_splits(depth: int) -> int:
    return min(max(depth // _LEAST_SPLIT_DEPTH, 1), _MOST_SPLITS)


def stages_that_fit(config: Config, dtype: DType, limits: DeviceLimits, beside: int = 0) -> int:
    """How many pipeline stages fit in shared memory, once `beside` bytes are set aside."""
    stage_bytes = (config["block_m"] + config["block_n"]) * config["block_k"] * dtype.itemsize
    return (limits.shared_bytes - _BARRIER_BYTES - beside) // stage_bytes


def _ladder(limits: DeviceLimits, arithmetic: ProductMode) -> tuple[tuple[int, int, int], ...]:
    if arithmetic == "exact":  # each thread holds its operands in registers too
        return _LADDER[:3]
    return _LADDER if limits.capability in (90, 100) else _LADDER[:-1]


def tile_configs(
    limits: DeviceLimits,
    dtype: DType,
    arithmetic: ProductMode,
    rows: int | None,
    *widths: int,
    fewest_rows: int | None = None,
    groups: int = 1,
    split_over: int = 0,
    most_k: int = DEPTH_STEP,
    most_results: int = LARGEST_TILE,
) -> list[Config]:
    """For `groups` products of `fewest_rows` to `rows` rows: the default tile, then alternatives.

    The default is the largest that gives half the multiprocessors a block at the fewest rows.
    `split_over` is the depth, if the kernel can split it. `most_results` bounds the tile of a
    kernel that needs its registers for more than the product.
    """
    rows = _MANY_ROWS if rows is None else rows
    fewest_rows = rows if fewest_rows is None else fewest_rows
    most_splits = _most_splits(split_over)

    def columns(config: Config) -> int:
        return sum(-(-width // config["block_n"]) for width in widths) * config["block_n"]

    def tiles(config: Config) -> int:
        return groups * -(-fewest_rows // config["block_m"]) * columns(config) // config["block_n"]

    def configured(block_m: int, block_n: int, warps: int) -> Config:
        # Rows of 128 bytes are the widest that one swizzle covers.
        block_k = min(16 if arithmetic == "exact" else 128 // dtype.itemsize, most_k)
        config = {"block_m": block_m, "block_n": block_n, "block_k": block_k, "warps": warps}
        idle = 2 * tiles(config) <= limits.multiprocessors
        return config | {
            "stages": min(4 if block_m < 128 else 3, stages_that_fit(config, dtype, limits)),
            "tma": int(limits.has_tma and arithmetic != "exact"),
            "splits": most_splits if idle and block_m * block_n <= _LARGEST_SPLIT_TILE else 1,
        }

    def suits(config: Config) -> bool:
        fills = 2 * tiles(config) * config["splits"] >= limits.multiprocessors
        # A wide tile is not worth a quarter more columns to compute; a narrow one has no choice.
        padding = 1.25 if config["block_n"] > 64 else 2
        snug = columns(config) < padding * max(sum(widths), 32)
        return fills and snug and config["block_m"] < 2 * rows

    fitting = (tile for tile in _ladder(limits, arithmetic) if tile[0] * tile[1] <= most_results)
    ladder = [configured(*tile) for tile in fitting]
    best = max((i for i, config in enumerate(ladder) if suits(config)), default=0)
    configs = [ladder[i] for i in (best, best + 1, best - 1) if 0 <= i < len(ladder)]
    if configs[0]["splits"] > 1:
        configs.append(configs[0] | {"splits": 1})
    if configs[0]["tma"] and configs[0]["block_m"] < 64:  # TMA's set-up slows a short kernel
        configs.append(configs[0] | {"tma": 0})
    return configs

"""Times a kernel through the direct launcher, in turn with its peer.

Both replay from CUDA graphs, for Python takes longer to start a kernel than a card does to run it.
"""

from collections.abc import Callable
from contextlib import ExitStack, closing
from ctypes import c_size_t, c_uint64
from dataclasses import replace

import numpy as np

from benchmarks.card.jobs import Result
from benchmarks.card.machine import Machine
from benchmarks.card.rows import ROWS, Row
from benchmarks.conformance.cuda_host import Node
from fuseline_kernels.backend import Precision
from fuseline_kernels.extents import evaluate, product
from fuseline_kernels.tensors import Array, Sizes, Tensor
from fuseline_planner.tuning.timing import time_interleaved

Run = Callable[[], object]

_REPEATS = 50
_RACE_SECONDS = 0.5


def _filled(row: Row, slot: int, tensor: Tensor, sizes: Sizes) -> Array:
    """Random numbers, for a card runs cooler and faster on zeros; repeated, to save time."""
    if slot in row.given and sizes != row.small:
        return row.given[slot]().astype(tensor.dtype)
    sample = row.case.inputs(row.small)[slot].astype(tensor.dtype).ravel()
    return np.resize(sample, [evaluate(extent, sizes) for extent in tensor.shape])


def _copy(node: Node, sizes: Sizes, repeats: int) -> Run:
    """It reads and writes as many bytes in all as the kernel's tensors have."""
    tensors = (*node.program.inputs, *node.program.outputs)
    size = sum(evaluate(product(each.shape), sizes) * each.dtype.itemsize for each in tensors) // 2
    size = -(-size // 256) * 256
    target, source = (c_uint64(node.allocate(size)) for _ in range(2))

    def run() -> None:
        for _ in range(repeats):
            node.on_card("cuMemcpyDtoDAsync_v2", target, source, c_size_t(size), node.stream)
        node.wait()

    return run


def _peer(machine: Machine, row: Row, precision: Precision, node: Node, repeats: int) -> Run | None:
    if row.peer == "copy":
        return _copy(node, row.sizes, repeats)
    if (device := machine.torch_device()) is None:
        return None
    from benchmarks.card import peers

    tensors = enumerate(row.problem.inputs)
    masks = (_filled(row, slot, each, row.sizes) for slot, each in tensors if each.dtype == bool)
    run = peers.operation(row.problem, precision, row.sizes, device, next(masks, None))
    return peers.replayed(run, repeats, machine.device) if machine.from_gpu else run


def scores(row: Row, ours: list[float], peer: float | None) -> Result:
    """From microseconds. Tuning takes the best configuration, so the target is held to that."""
    result: Result = {"default_us": round(ours[0], 2), "best_us": round(min(ours), 2)}
    if peer is None:
        return result
    speed = peer / min(ours)
    return result | {
        "peer_us": round(peer, 2),
        "speed_over_peer": round(speed, 3),
        "h100_target": row.target,
        "reaches_target": None if row.target is None else speed >= row.target,
    }


def measure(machine: Machine, name: str, precision: Precision) -> Result:
    row, backend, repeats = ROWS[name], machine.backend(), _REPEATS
    candidates, weights = row.candidates(backend, precision), row.case.weights()
    if not machine.from_gpu:
        row, candidates, repeats = replace(row, sizes=row.small), candidates[:1], 1
    backend.prepare((row.problem, candidate) for candidate in candidates)
    programs = [backend.build(row.problem, candidate) for candidate in candidates]
    with ExitStack() as cleanup:
        nodes = []
        for program, candidate in zip(programs, candidates, strict=True):
            packed = backend.pack(row.problem, candidate, weights)
            node = Node(program, packed, device=machine.device)
            nodes.append(cleanup.enter_context(closing(node)))
        inputs = [
            nodes[0].upload(_filled(row, slot, tensor, row.sizes))
            for slot, tensor in enumerate(programs[0].inputs)
        ]
        runs = [node.captured([node.start(*inputs)] * repeats) for node in nodes]
        peer = _peer(machine, row, precision, nodes[0], repeats)
        runs += [peer] if peer else []
        times = [each.best / repeats * 1e6 for each in time_interleaved(runs, _RACE_SECONDS)]
    tried = [
        dict(candidate.configs[0], us=round(us, 2))
        for candidate, us in zip(candidates, times, strict=False)
    ]
    summary = scores(row, times[: len(nodes)], times[-1] if peer else None)
    timed = machine.reportable(summary | {"configurations": tried})
    return {"sizes": row.sizes, "peer": row.peer if peer else None, **timed}

"""Problems at the sizes of real models, and what NVIDIA's cuobjdump says of their cubins."""

import re

import numpy as np

from fuseline_kernels.cuda import cuobjdump
from fuseline_kernels.problems.attention import Bias, Hide, Sequences
from fuseline_kernels.tensors import Tensor, View
from tests.kernels import cases
from tests.kernels.cases import BOOL, I64, LOWEST, B, M, N, floats, linear
from tests.kernels.cuda.cases import convolution

_KEYS, _SQUARE = View(3, (M, 0, 0, 0, 1)), View(3, (N * M, 0, 0, M, 1))
_PACKED = (Tensor(BOOL, (B, M)), Tensor(I64, (33,)))
_SHAPE = (B, N, 768)

REAL_SIZED = {
    "qkv": linear(4096, 4096, 1024, 1024, has_bias=True),
    "gelu": linear(768, 3072, has_bias=True, activation="gelu"),
    "gated": linear(576, 1536, 1536, gated=True, activation="silu"),
    "norm-384": cases.norm(384, residual=(B, N), has_bias=True),
    "norm-16384": cases.norm(16384, centred=False, residual=(B, N), saves_sum=True),
    "attention-32": cases.attention(32, Bias(_KEYS), extra=(floats(B, M),)),
    "attention-64": cases.attention(64, Bias(_SQUARE), extra=(floats(B, N, M),)),
    "attention-128": cases.attention(
        128, Hide(_KEYS, M - N, LOWEST), extra=(Tensor(BOOL, (B, M)),), groups=4, zeroes_nan=True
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
    "preprocess": cases.preprocess((224, 224), "half_pixel"),
    "elementwise": cases.elementwise(
        _SHAPE,
        (floats(*_SHAPE), floats(768)),
        (View(0, cases.dense(_SHAPE)), View(1, (0, 0, 1))),
        [("add", 0, 1), ("tanh", 2), ("pow", 3, 1), ("div", 4, 3.0)],
    ),
}


def launches(backend, problem, candidates):
    """Those with distinct cubins."""
    backend.prepare((problem, candidate) for candidate in candidates)
    programs = [backend.build(problem, candidate) for candidate in candidates]
    found = (launch for each in programs for bucket in each.buckets for launch in bucket.launches)
    return list({launch.code.cubin: launch for launch in found}.values())


def resources(launch):
    return cuobjdump.resources(launch.code.cubin)


def listing(launch):
    """By address: each instruction's predicate, name and operands."""
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+)?\s*([A-Z][\w.]*)([^;]*);"
    found = re.findall(pattern, cuobjdump.dump(launch.code.cubin, "-sass"))
    return {
        int(at, 16): (guard, name, re.split(r",\s*", rest.strip()))
        for at, guard, name, rest in found
    }


def instructions(launch):
    return {name for _, name, _ in listing(launch).values()}


def _registers(operand, count):
    found = re.fullmatch(r"R(\d+)", operand)
    return frozenset(range(int(found[1]), int(found[1]) + count) if found else ())


def _written(name, operands):
    parts = name.split(".")
    if "128" in parts or name.startswith("LDSM") and parts[-1] == "4":  # noqa: RUF021
        return _registers(operands[0], 4)
    pair = {"64", "WIDE", "CS2R"} & set(parts) or name.startswith("LDSM") and parts[-1] == "2"  # noqa: RUF021
    return _registers(operands[parts[0] == "SHFL"], 2 if pair else 1)


def wgmma_races(code):
    """Where, on some path, a register is written while a wgmma in flight has it as an operand."""
    races, seen, pending = set(), set(), [(0, (frozenset(),))]
    while pending:
        state = pending.pop()
        if state in seen or state[0] not in code:
            continue
        seen.add(state)
        at, groups = state  # the last group is not yet committed
        guard, name, operands = code[at]
        if name.startswith("HGMMA"):
            groups = (*groups[:-1], groups[-1] | _registers(operands[1], 4))
            groups = (*groups[-16:], frozenset()) if operands[-1] == "gsb0" else groups
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[1], 16) :]
        elif _written(name, operands) & frozenset().union(*groups):
            races.add(at)
        if name.startswith("BRA"):
            pending.append((int(operands[-1], 16), groups))
        if guard or len(operands) > 1 or not name.startswith(("BRA", "EXIT")):
            pending.append((at + 16, groups))
    return races

"""The kernels that are timed, at the sizes of real models, with their peers and H100 targets."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from benchmarks.conformance import cases, movement_cases, paged_cases
from benchmarks.conformance.cases import BOOL, B, Case, M, N, floats
from benchmarks.conformance.cuda_accuracy import everywhere
from benchmarks.conformance.cuda_cases import convolution
from benchmarks.conformance.real_sizes import REAL_SIZED
from fuseline_kernels.backend import Backend, Candidate, Precision
from fuseline_kernels.extents import evaluate
from fuseline_kernels.problems.attention import Hide
from fuseline_kernels.problems.elementwise import Elementwise, Step
from fuseline_kernels.problems.paged_attention import PAGE_TOKENS
from fuseline_kernels.problems.problem import Problem
from fuseline_kernels.tensors import Array, Tensor, View

SMALL = {"b": 1, "n": 19, "m": 19}


@dataclass(frozen=True)
class Row:
    problem: Problem
    sizes: dict[str, int]
    peer: Literal["cuBLAS", "SDPA", "cuDNN", "copy"]
    target: float | None = None  # the least that the peer's time over ours should be on an H100
    # For the slots where any random numbers won't do, the input at these sizes.
    given: Mapping[int, Callable[[], Array]] = field(default_factory=dict)
    own_case: Case | None = None  # for a problem whose small inputs must fit together

    @property
    def small(self) -> dict[str, int]:
        return self.own_case.sizes[-1] if self.own_case else SMALL

    @property
    def case(self) -> Case:
        if self.own_case:
            return self.own_case
        experts = getattr(self.problem, "experts", None)
        shaped = {2: lambda indices: indices % experts} if experts else {}
        return Case(type(self.problem).__name__, self.problem, (SMALL,), shaped)

    def candidates(self, backend: Backend, precision: Precision) -> list[Candidate]:
        """What tuning would choose among at these sizes, the default first."""
        offered = backend.candidates(self.problem, precision)
        template = backend.template(self.problem, offered[0])
        bucket = bisect_left(template.bucket_limits()[:-1], evaluate(template.rows, self.sizes))
        return list(dict.fromkeys(everywhere(candidate, bucket) for candidate in offered))


_CAUSAL = Hide(None, M - N, -np.inf)
_LAST_3X3 = convolution(512, 512, (3, 3), pads=(1,) * 4, activation="relu")  # of ResNet-50
_EMBEDDING = movement_cases.embedding(64 * 512, 768, 512)
_CAST = Elementwise(
    inputs=(floats(N),),
    outputs=(Tensor(np.dtype(np.float16), (N,)),),
    shape=(N,),
    operands=(View(0, (1,)),),
    steps=(Step("float16", (0,)),),
    results=(1,),
)
_PADDED = cases.attention(
    64, Hide(View(3, (M, 0, 0, 0, 1)), None, -1e4), extra=(Tensor(BOOL, (B, M)),)
)


def _real_tokens() -> Array:
    return np.arange(512) < np.linspace(64, 512, 96)[:, None]


def _every_id() -> Array:
    return np.random.default_rng(0).permutation(64 * 512).reshape(64, 512)


def _step_of_generation(sequences: int, width: int) -> Row:
    """One token for each sequence, which ends its last page."""
    case, pages = paged_cases.case("paged", paged_cases.paged(16, 4, 128)), sequences * width
    shape = (pages, *case.problem.inputs[1].shape[1:])
    given = {
        1: lambda: np.resize(np.random.default_rng(0).normal(size=1 << 20).astype("f"), shape),
        2: lambda: np.random.default_rng(0).permutation(pages).reshape(sequences, width),
        3: lambda: np.arange(sequences),
        4: lambda: np.full(sequences, width * PAGE_TOKENS - 1),
    }
    sizes = {"rows": sequences, "sequences": sequences, "width": width, "pages": pages}
    return Row(case.problem, sizes, "copy", given=given, own_case=case)


# The tensors of those that race a copy are well past the size of any card's cache.
ROWS = {
    "linear-gelu": Row(REAL_SIZED["gelu"], {"n": 8192}, "cuBLAS", 0.9),
    "attention-64": Row(cases.attention(64), {"b": 96, "n": 512, "m": 512}, "SDPA", 1.0),
    "norm": Row(cases.norm(1024, residual=(B, N)), {"b": 64, "n": 1024}, "copy", 0.8),
    "convolution": Row(REAL_SIZED["convolution"], {"b": 64, "n": 14, "m": 14}, "cuDNN"),
    "elementwise": Row(
        next(case.problem for case in cases.elementwise_cases()),
        {"b": 64, "n": 1024, "m": 1024},
        "copy",
        0.8,
    ),
    "linear-qkv": Row(cases.linear(2048, 2048, 512, 512), {"n": 4096}, "cuBLAS", 0.9),
    "linear-gated": Row(REAL_SIZED["gated"], {"n": 8192}, "cuBLAS", 0.9),
    "linear-rotated": Row(REAL_SIZED["rotated-qkv"], {"b": 32, "n": 256}, "cuBLAS", 0.9),
    "linear-few-rows": Row(cases.linear(3072, 768, has_bias=True), {"n": 16}, "cuBLAS", 0.9),
    "linear-1025-rows": Row(cases.linear(768, 768, has_bias=True), {"n": 1025}, "cuBLAS", 0.9),
    # Their peer multiplies floats.
    "linear-int8": Row(REAL_SIZED["gelu"], {"n": 8192}, "cuBLAS"),
    "linear-dynamic-int8": Row(REAL_SIZED["dynamic-int8"], {"n": 8192}, "cuBLAS"),
    "linear-4-bit": Row(REAL_SIZED["4-bit"], {"n": 4096}, "cuBLAS"),
    "linear-4-bit-one-row": Row(REAL_SIZED["4-bit"], {"n": 1}, "cuBLAS"),
    "attention-one-query": Row(
        cases.attention(128, _CAUSAL, groups=4), {"b": 4, "n": 1, "m": 4096}, "SDPA", 1.0
    ),
    "attention-paged": _step_of_generation(sequences=64, width=64),
    "attention-padded": Row(_PADDED, {"b": 96, "n": 512, "m": 512}, "SDPA", 1.0, {3: _real_tokens}),
    "embedding": Row(_EMBEDDING, {"b": 64, "n": 512}, "copy", 0.8, {0: _every_id}),
    "max-pool": Row(REAL_SIZED["max-pooling"], {"b": 128, "n": 112, "m": 112}, "copy"),
    "mean-of-tokens": Row(movement_cases.reduction("mean", 768), {"b": 256, "n": 512}, "copy"),
    "convolution-batch-1": Row(_LAST_3X3, {"b": 1, "n": 7, "m": 7}, "cuDNN"),
    "attention-128-causal": Row(
        cases.attention(128, _CAUSAL), {"b": 32, "n": 2048, "m": 2048}, "SDPA", 1.0
    ),
    "convolution-stem": Row(REAL_SIZED["stem"], {"b": 32, "n": 224, "m": 224}, "cuDNN"),
    "convolution-pointwise": Row(REAL_SIZED["pointwise"], {"b": 64, "n": 14, "m": 14}, "cuDNN"),
    "experts": Row(cases.experts(512, 1024, 512, 8, 2), {"n": 8192}, "cuBLAS"),
    "mean-of-pixels": Row(REAL_SIZED["global-pooling"], {"b": 1024, "n": 7, "m": 7}, "copy"),
    "concat": Row(REAL_SIZED["appended"], {"b": 256, "n": 196, "m": 1}, "copy", 0.8),
    "cast": Row(_CAST, {"n": 1 << 26}, "copy", 0.8),
    "scan": Row(REAL_SIZED["scan"], {"b": 4096, "n": 2048}, "copy"),
    "routing": Row(REAL_SIZED["routing"], {"n": 16384}, "copy"),
    "rotary": Row(REAL_SIZED["rotary"], {"b": 128, "n": 1024}, "copy"),
    "preprocess": Row(REAL_SIZED["preprocess"], {"b": 256, "n": 256, "m": 256}, "copy"),
}
AT_INT8 = ("linear-int8",)  # the other rows are timed in fp16 and at the precision auto

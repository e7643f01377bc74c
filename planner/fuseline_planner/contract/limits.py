"""How large a model the operator lets a client build, and how large a batch is by default."""

import sys
from dataclasses import dataclass

CUDA_BATCH_TOKENS = 16_384  # the default budget of one batch on a card, which tuning times too


@dataclass(frozen=True)
class Limits:
    nodes: int = sys.maxsize
    nesting: int = sys.maxsize  # of subgraphs and function calls
    tensor_bytes: int = sys.maxsize


UNLIMITED = Limits()

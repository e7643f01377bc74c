"""How large a model the operator lets a client build."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    nodes: int = sys.maxsize
    nesting: int = sys.maxsize  # of subgraphs and function calls
    tensor_bytes: int = sys.maxsize


UNLIMITED = Limits()

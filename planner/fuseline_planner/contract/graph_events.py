"""What becomes of CUDA graphs as a model serves, in the words by which it is counted."""

from typing import Literal, TypeAlias

GraphEvent: TypeAlias = Literal["captured", "replayed", "dropped"]

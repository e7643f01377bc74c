"""The CUDA graph events that are counted while a model serves."""

from typing import Literal, TypeAlias

GraphEvent: TypeAlias = Literal["captured", "replayed", "dropped"]

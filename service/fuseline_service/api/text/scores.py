"""The last steps from a model's rows to an answer."""

import numpy as np

from fuseline_planner.contract.text import Scoring
from fuseline_service.tensors.raw_codec import Array

_TINY = 1e-12


def normalized(vectors: Array) -> Array:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _TINY))


def scores(logits: Array, scoring: Scoring) -> Array:
    wide = logits.astype(np.float64)
    if scoring == "none":
        return wide
    rivals = np.logaddexp(0, wide) if scoring == "sigmoid" else _log_sum(wide)
    return np.asarray(np.exp(wide - rivals))


def best_first(row: Array, most: int | None) -> list[int]:
    """The indices of the highest numbers. Equal ones keep their order."""
    return [int(place) for place in np.argsort(-row, kind="stable")[:most]]


def _log_sum(logits: Array) -> Array:
    return np.asarray(np.logaddexp.reduce(logits, axis=1, keepdims=True))

"""Chooses a sequence's next token from its logits."""

from collections import Counter

import numpy as np

from fuseline_kernels.tensors import Array
from fuseline_service.worker.step_messages import Sampling

_FIRST_CANDIDATES = 256  # they nearly always hold `top_p`, which spares sorting the vocabulary
_BLOCK = 256


class Sampler:
    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(sampling.seed)
        self._counts = Counter[int]()

    def choose(self, logits: Array) -> int:
        """The penalties apply first, then the temperature, `top_k` and `top_p`."""
        sampling = self._sampling
        if self._counts and (sampling.presence_penalty or sampling.frequency_penalty):
            counts, logits = np.array([*self._counts.values()]), logits.copy()
            logits[[*self._counts]] -= (
                sampling.presence_penalty + sampling.frequency_penalty * counts
            )
        is_greedy = sampling.temperature == 0 or sampling.top_k == 1
        chosen = int(logits.argmax()) if is_greedy else self._draw(logits)
        self._counts[chosen] += 1
        return chosen

    def _draw(self, logits: Array) -> int:
        sampling, ids = self._sampling, None
        if 0 < sampling.top_k < len(logits):
            logits = logits[ids := highest(logits, sampling.top_k)]
        with np.errstate(over="ignore", under="ignore"):
            coldest = float(np.finfo(np.float32).tiny)
            weights = np.exp(
                (logits - logits.max()) / np.float32(max(sampling.temperature, coldest))
            )
        if sampling.top_p < 1:
            kept = _nucleus(weights, sampling.top_p)
            weights, ids = weights[kept], kept if ids is None else ids[kept]
        place = self._weighted(weights)
        return place if ids is None else int(ids[place])

    def _weighted(self, weights: Array) -> int:
        """A block is drawn first, since a running sum over the whole vocabulary is slow."""
        sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        start = self._by_running_sum(sums) * _BLOCK
        return start + self._by_running_sum(weights[start : start + _BLOCK])

    def _by_running_sum(self, weights: Array) -> int:
        ends = weights.cumsum(dtype=float)
        return int(ends.searchsorted((1 - self._random.random()) * ends[-1]))


def highest(values: Array, count: int) -> Array:
    """The indices of the `count` highest values, the highest first."""
    if count < len(values):
        places = np.sort(np.argpartition(values, -count)[-count:])
        return places[np.argsort(-values[places], kind="stable")]
    return np.argsort(-values, kind="stable")


def _nucleus(weights: Array, share: float) -> Array:
    """The indices of the fewest weights that add up to `share` of the total."""
    wanted, count = share * weights.sum(dtype=float), _FIRST_CANDIDATES
    while True:
        places = highest(weights, count)
        needed = int(weights[places].cumsum(dtype=float).searchsorted(wanted)) + 1
        if needed <= len(places) or count >= len(weights):
            return places[:needed]
        count *= 16


def log_probabilities(
    logits: Array, chosen: int, likeliest: int
) -> tuple[float, tuple[tuple[int, float], ...]]:
    """Those of the chosen and the likeliest tokens, before any penalty or temperature."""
    shifted = logits - logits.max()
    found = shifted - np.log(np.exp(shifted).sum())
    ids = highest(found, likeliest).tolist() if likeliest else []
    return float(found[chosen]), tuple((each, float(found[each])) for each in ids)

"""Pads small requests to a few shapes, so that they can replay the same CUDA graphs.

A request is padded whether or not its bucket has a graph yet. Rounding depends on the shapes that
the kernels get, so this keeps the results bit-identical before and after the capture.
"""

import math
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fuseline_kernels.tensors import Array
from fuseline_planner.bounds.checking import PastTheTable, check_tables
from fuseline_planner.bounds.explain import explain_sizes
from fuseline_planner.contract.batching import Padding
from fuseline_planner.contract.bounds import Bounds
from fuseline_planner.runtime.cuda_graphs import bucket
from fuseline_planner.runtime.sessions import Feeds, Outputs

# Past these, padding is likely to cost more work than a graph saves in launches. Both are guesses.
_MOST_TOKENS = 2048
_MOST_VALUES = 1 << 20  # in all inputs: about six images
_LEAST_LENGTH = 16


class Padded(NamedTuple):
    inputs: Feeds
    rows: int  # the request's own
    appended: int  # tokens


class Buckets:
    """For a model whose rows are independent. `required` names its inputs."""

    def __init__(self, required: Collection[str], padding: Padding | None, bounds: Bounds) -> None:
        self._required, self._bounds = set(required), bounds
        self._by_token = {padding.mask, *padding.inputs} if padding else set()
        self._padding = padding if self._by_token <= self._required else None
        self._admits = lru_cache(1024)(lambda shapes: not explain_sizes(bounds, dict(shapes)))

    def pad(self, inputs: Feeds) -> Padded | None:
        """Returns None if the inputs should run unpadded. Padding never overruns a lookup table."""
        counts = {len(array) if array.ndim else 0 for array in inputs.values()}
        if inputs.keys() != self._required or len(counts) != 1 or not (rows := counts.pop()):
            return None
        length = self._length(inputs)
        appended = bucket(max(length, _LEAST_LENGTH)) - length if length else 0
        # A position table may end before the bucket does. The rows can still be padded then.
        for tokens in dict.fromkeys((appended, 0)):
            if (tokens or bucket(rows) > rows) and (padded := self._padded(inputs, rows, tokens)):
                return Padded(padded, rows, tokens)
        return None

    def cut(self, padded: Padded, outputs: Outputs) -> Outputs:
        """The request's own part of the outputs, as views."""
        own = {name: output[: padded.rows] for name, output in outputs.items()}
        if padded.appended and self._padding:
            for name in own.keys() & self._padding.outputs.keys():
                before = (slice(None),) * (self._padding.outputs[name] % own[name].ndim)
                own[name] = own[name][(*before, slice(-padded.appended))]
        return own

    def _length(self, inputs: Feeds) -> int:
        padding = self._padding
        # With tokens in its cache, a request's shapes do not recur however the new ones are padded.
        if padding is None or (padding.past and inputs[padding.past[0]].size):
            return 0
        return padding.extensible_length(inputs)

    def _padded(self, inputs: Feeds, rows: int, appended: int) -> Feeds | None:
        shapes = {name: [bucket(rows), *array.shape[1:]] for name, array in inputs.items()}
        for name in self._by_token if appended else ():
            shapes[name][1] += appended
        is_small = sum(map(math.prod, shapes.values())) <= _MOST_VALUES and all(
            math.prod(shapes[name][:2]) <= _MOST_TOKENS for name in self._by_token & shapes.keys()
        )
        # Padding must neither break a rule on sizes, nor hide that the request breaks one.
        own = tuple((name, array.shape) for name, array in inputs.items())
        grown = tuple((name, tuple(shape)) for name, shape in shapes.items())
        if not (is_small and self._admits(own) and self._admits(grown)):
            return None
        padded = {name: _grown(inputs[name], shape) for name, shape in grown}
        try:
            check_tables(self._bounds, padded, failed=True)
        except PastTheTable:
            return None
        return padded


def _grown(array: Array, shape: tuple[int, ...]) -> Array:
    """New tokens are zeros. New rows repeat the last, which holds values that the model takes."""
    grown = np.zeros(shape, array.dtype)
    grown[tuple(map(slice, array.shape))] = array
    grown[len(array) :] = grown[len(array) - 1]
    return grown

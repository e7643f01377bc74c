"""Says what counts as the error of a model at `precision: int8`."""

import math

import numpy as np

from fuseline_planner.contract.batching import Padding
from fuseline_planner.probes.contents import is_float
from fuseline_planner.runtime.sessions import Feeds, Outputs
from fuseline_planner.verification.compare import output_errors


def int8_errors(
    actual: Outputs, expected: Outputs, feeds: Feeds, padding: Padding | None
) -> dict[str, float]:
    """The error of each output, at the real tokens alone. A key-value cache counts as one output.

    Nobody reads a masked token's result, and under left padding it may lose ten times as much. And
    the last layer of a cache loses twice as much as the logits do, which are what it is there for.
    """
    cache = [name for name, result in expected.items() if _extends_an_input(result, feeds)]
    if padding and padding.mask and not padding.skipped:
        actual, expected = (_at_real_tokens(side, feeds, padding) for side in (actual, expected))
    errors = output_errors(actual, expected)
    if cache:
        mean_square = sum(errors[name] ** 2 for name in cache) / len(cache)
        errors |= dict.fromkeys(cache, math.sqrt(mean_square))
    return errors


def _at_real_tokens(outputs: Outputs, feeds: Feeds, padding: Padding) -> Outputs:
    result, mask = dict(outputs), feeds[padding.mask]
    for name in outputs.keys() & padding.outputs.keys():
        by_token = np.moveaxis(outputs[name], padding.outputs[name], 1)
        past = mask.shape[1] - by_token.shape[1]  # which a mask spans, and logits do not
        if past >= 0 and len(by_token) == len(mask):
            result[name] = by_token[mask[:, past:] != 0]
    return result


def _extends_an_input(result: object, feeds: Feeds) -> bool:
    """As a layer's present keys or values, of [batch, heads, tokens, size], extend its past."""
    if not (isinstance(result, np.ndarray) and result.ndim == 4 and is_float(result.dtype)):
        return False
    batch, heads, tokens, size = result.shape
    shapes = (past.shape for past in feeds.values() if past.ndim == 4)
    return any((b, h, s) == (batch, heads, size) and t < tokens for b, h, t, s in shapes)

"""Zeroes the source model's outputs at masked tokens, as a model that skips padding does."""

from contextlib import suppress

import numpy as np

from fuseline_planner.contract.batching import Padding
from fuseline_planner.runtime.sessions import Feeds, Outputs


def zeroed(outputs: Outputs, feeds: Feeds, padding: Padding | None) -> Outputs:
    if padding is None or not padding.skipped:
        return outputs
    result, hidden = dict(outputs), feeds[padding.mask] == 0
    for name in outputs.keys() & padding.outputs.keys():
        result[name] = outputs[name].copy()
        by_token = np.moveaxis(result[name], padding.outputs[name], 1)
        with suppress(ValueError):  # a request that breaks the plan may have any shapes
            by_token[np.broadcast_to(hidden, by_token.shape[:2])] = 0
    return result

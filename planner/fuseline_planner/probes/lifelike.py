"""Makes a generated request more like a client's, for measuring what int8 loses.

Generated inputs are awkward on purpose, to find defects, and a trained model amplifies errors on
them. SmolLM2's logits lose 0.21 with left padding and made-up positions, 0.02 to 0.05 on the same
kind of random tokens without those, and 0.05 on prose.
"""

import numpy as np

from fuseline_kernels.tensors import Array
from fuseline_planner.runtime.sessions import Feeds


def lifelike(feeds: Feeds) -> dict[str, Array]:
    """With padding on the right alone, positions that count up, and one segment.

    It goes by the inputs' names. A wrong guess only gives another request that the source runs.
    """
    by_token = {name: x for name, x in feeds.items() if x.ndim == 2 and x.dtype.kind in "biuf"}
    masks = [name for name in by_token if "mask" in name.lower()]
    result = dict(feeds)
    for name, x in by_token.items():
        length = x.shape[1]
        if name in masks:
            result[name] = np.ones_like(x)
            result[name][1::3, length - length // 4 :] = 0
        elif x.dtype.kind in "iu" and "position" in name.lower():
            past = max(feeds[masks[0]].shape[1] - length, 0) if masks else 0
            result[name] = np.zeros_like(x) + np.arange(past, past + length).astype(x.dtype)
        elif x.dtype.kind in "iu" and ("token_type" in name.lower() or "segment" in name.lower()):
            result[name] = np.zeros_like(x)
    return result

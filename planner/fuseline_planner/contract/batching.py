"""What a plan says about running several requests as one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from fuseline_planner.contract.record import Record


class Batching(Record):
    enabled: bool
    reason: str


class Padding(Record):
    """What the analysis found about masked tokens. With no mask, it only gives the reason."""

    mask: str  # the input, of shape [batch, tokens], that is 0 at padding; "" if there is none
    inputs: tuple[str, ...]  # those whose axis 1 counts tokens
    outputs: dict[str, int]  # those that have an axis of tokens, and which it is
    skipped: bool  # masked tokens cost no work, and the outputs are 0 there
    # Zeros may be appended to a request's tokens, if its mask holds 0 and 1 and starts each row
    # with 1. Its answer is then the padded answer with the appended tokens cut off.
    extensible: bool
    note: str
    reason: str | None = None  # why texts of different lengths can't share a batch
    # An input and its axis that count the tokens in a key-value cache. The mask has an entry for
    # each of those, before those of the new tokens.
    past: tuple[str, int] | None = None
    full_masks_only: bool = False  # only a request whose mask is all 1 may be extended

    def extensible_length(self, inputs: Mapping[str, npt.NDArray[Any]]) -> int:
        """The number of tokens in each of the request's rows, or 0 if it may not be padded."""
        if not self.extensible:
            return 0
        mask = inputs[self.mask]
        if mask.ndim != 2 or not mask.size:
            return 0
        rows, length = mask.shape
        if self.past:
            name, axis = self.past
            length -= sum(inputs[name].shape[axis : axis + 1])
        others = (inputs[name] for name in self.inputs if name != self.mask)
        if length < 1 or any(array.shape[:2] != (rows, length) for array in others):
            return 0
        ones = mask == 1
        count = np.count_nonzero(ones)
        if count == mask.size:
            return int(length)
        plain = count == np.count_nonzero(mask) and ones[:, 0].all()
        return int(length) if plain and not self.full_masks_only else 0

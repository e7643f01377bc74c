"""Splits a request's texts by length, into small batches that need little padding."""

from collections.abc import Sequence

import numpy as np

from fuseline_planner.contract.signature import Signature
from fuseline_planner.contract.text import TextFormat, text_feeds
from fuseline_service.serving.batching import BatchRules
from fuseline_service.tensors.raw_codec import Array, dtype_of
from fuseline_service.text.tokenizer import Tokens

_MOST_WASTE = 1 / 16  # of a full batch


def split_by_length(lengths: Sequence[int], rules: BatchRules) -> list[list[int]]:
    """The indices of the texts in each batch. Padding is added only where the plan allows it."""
    if not rules.inputs:  # a row's answer may depend on the other rows
        return [[place] for place in range(len(lengths))]
    may_pad = rules.padding is not None and rules.padding.extensible
    most_waste = max(rules.run_cost, rules.budget * _MOST_WASTE) if may_pad else 0
    batches: list[list[int]] = []
    longest, tokens, waste = 0, 0, 0.0
    for place in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        tokens += lengths[place]
        waste += (longest - lengths[place]) * rules.padding_cost
        full = not batches or len(batches[-1]) == rules.max_rows
        if full or waste > most_waste or tokens + waste > rules.budget:
            batches.append([])
            longest, tokens, waste = lengths[place], lengths[place], 0.0
        batches[-1].append(place)
    return batches


def model_inputs(
    texts: Sequence[Tokens], form: TextFormat, signature: Signature
) -> dict[str, Array]:
    length = form.fixed_length or max(len(text.ids) for text in texts)
    ids, mask, type_ids = np.zeros((3, len(texts), length), np.int64)
    for row, text in enumerate(texts):
        end = len(text.ids)
        ids[row, :end], mask[row, :end], type_ids[row, :end] = text.ids, 1, text.type_ids
    return {
        name: array.astype(dtype_of(signature.input_named[name].datatype), copy=False)
        for name, array in text_feeds(form.inputs, ids, mask, type_ids).items()
    }

"""The classification extension: an output's highest scores, in place of the output."""

import math

import numpy as np

from fuseline_service.api.infer import InferResult
from fuseline_service.errors import ServiceError
from fuseline_service.tensors.raw_codec import Array, datatype_of


def classify(result: InferResult, name: str, count: int) -> Array:
    """For each row, or for the whole tensor: "score:index", or with labels "score:index:label"."""
    scores = result.outputs.tensors[name]
    if scores.dtype.kind in "Ob":
        message = f"output {name!r} is {datatype_of(scores.dtype)}; classification needs numbers"
        raise ServiceError("invalid_input", message)
    labels = result.interface.labels.get(name, ()) if result.interface else ()
    leading = scores.shape[: int(_has_rows(result, name))]
    rows = scores.reshape(math.prod(leading), math.prod(scores.shape[len(leading) :]))
    whole = rows.dtype.kind in "iu"
    rows = rows if whole else rows.astype(np.float64)
    # Inverting the bits reverses the order of integers, with none of negation's overflow.
    best = np.argsort(~rows if whole else -rows, axis=1, kind="stable")[:, :count]
    texts = []
    for score, index in zip(np.take_along_axis(rows, best, 1).flat, best.flat, strict=True):
        text = f"{score}:{index}" if whole else f"{score:f}:{index}"
        texts.append(f"{text}:{labels[index]}" if index < len(labels) and labels[index] else text)
    return np.array(texts, object).reshape(*leading, best.shape[1])


def _has_rows(result: InferResult, name: str) -> bool:
    """A model that can't be batched, such as a quantised one, may still take several rows."""
    if result.interface and result.interface.batched is not None:
        return result.interface.batched
    shape = result.signature.output_named[name].shape or ()
    fixed = len(shape) < 2 or (isinstance(shape[0], int) and shape[0] >= 0)
    return result.batched or not fixed

"""Finds what each input of a text model wants, and how much of it the model can take."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from fuseline_planner.bounds.checking import PastTheTable, check_tables
from fuseline_planner.contract.bounds import Bounds
from fuseline_planner.contract.errors import InvalidCompanion, quoted
from fuseline_planner.contract.signature import Port, Signature
from fuseline_planner.contract.text import TOKENIZER, Role, TextInput, text_feeds
from fuseline_planner.text.companions import ModelConfig, NoTask

# Exporters keep the argument names of transformers, or of the first BERT.
_ROLES: dict[str, Role] = {
    "input_ids": "ids",
    "attention_mask": "mask",
    "input_mask": "mask",
    "token_type_ids": "type_ids",
    "segment_ids": "type_ids",
    "position_ids": "positions",
}


def text_inputs(signature: Signature, config: ModelConfig) -> tuple[TextInput, ...]:
    inputs = tuple(_input(port, config) for port in signature.inputs if not port.optional)
    if not any(each.role == "ids" for each in inputs):
        raise NoTask("it has no input 'input_ids'")
    return inputs


def fixed_length(signature: Signature, inputs: Sequence[TextInput]) -> int | None:
    """Of a model that was exported for one length of text."""
    names = {each.role: each.name for each in inputs}
    rows, length = (_size(axis) for axis in signature.input_named[names["ids"]].shape or (-1, -1))
    if rows not in (None, 1) or (length and "mask" not in names):
        raise NoTask("its inputs have a fixed shape; export it with dynamic axes")
    return length


def check_vocabulary(bounds: Bounds, inputs: Sequence[TextInput], highest_id: int) -> None:
    if fault := _past_a_table(bounds, inputs, [highest_id]):
        raise InvalidCompanion(
            f"{TOKENIZER} has ids up to {highest_id}, which the model can't take ({fault});"
            " upload the tokenizer that the model was trained with"
        )


def longest(bounds: Bounds, inputs: Sequence[TextInput], stated: int, token: int) -> int:
    """The stated length, or less where the model's table of positions ends before that."""

    def fails(length: int) -> bool:
        return _past_a_table(bounds, inputs, [token] * length) is not None

    return bisect_left(range(1, stated + 1), True, key=fails)


def _past_a_table(bounds: Bounds, inputs: Sequence[TextInput], ids: list[int]) -> str | None:
    row = np.array([ids], np.int64)
    feeds = text_feeds(inputs, row, np.ones_like(row), np.zeros_like(row))
    try:
        check_tables(bounds, feeds, failed=True)
    except PastTheTable as fault:
        return str(fault)
    return None


def _input(port: Port, config: ModelConfig) -> TextInput:
    rank = len(port.shape) if port.shape is not None else 2
    if port.name in _ROLES and rank == 2:
        return TextInput(name=port.name, role=_ROLES[port.name])
    if port.name == "use_cache_branch":
        return TextInput(name=port.name, role="uses_cache")
    if port.name.startswith("past") and port.shape and rank == 4:
        heads, tokens, size = map(_size, port.shape[1:])
        if heads and tokens is None and (size := size or config.head_dim):
            return TextInput(name=port.name, role="cache", empty_shape=(heads, 0, size))
    raise NoTask(f"its input {quoted(port.name)} can't be made from a text")


def _size(axis: int | str) -> int | None:
    return axis if isinstance(axis, int) and axis > 0 else None

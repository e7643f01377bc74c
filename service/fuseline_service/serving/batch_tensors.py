"""Joining the parts of a batch into one set of inputs, and cutting its outputs apart again."""

import json
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from fuseline_service.serving.batching import Part, T
from fuseline_service.tensors.raw_codec import Array


class Misfit(Exception):
    """An output does not have the rows that the plan promised."""


def join(parts: Sequence[Part[Any]]) -> Mapping[str, Array]:
    """A lone part is not copied."""
    first = parts[0]
    if len(parts) == 1:
        if first.whole:
            return first.request.inputs
        return {name: x[first.start : first.stop] for name, x in first.request.inputs.items()}
    joined = {}
    for name in first.request.inputs:
        pieces = [part.request.inputs[name][part.start : part.stop] for part in parts]
        if len({piece.shape[1:] for piece in pieces}) == 1:
            joined[name] = np.concatenate(pieces)
            continue
        length = max(piece.shape[1] for piece in pieces)
        shape = (sum(map(len, pieces)), length, *pieces[0].shape[2:])
        joined[name] = padded = np.zeros(shape, pieces[0].dtype)
        row = 0
        for piece in pieces:
            padded[row : row + len(piece), : piece.shape[1]] = piece
            row += len(piece)
    return joined


def cut(parts: Sequence[Part[Any]], outputs: Mapping[str, Array]) -> list[dict[str, Array]]:
    """Each part's rows, without the tokens that were appended to them, as views."""
    rows = sum(part.stop - part.start for part in parts)
    for name, output in outputs.items():
        if output.shape[:1] != (rows,):
            raise Misfit(f"{name!r} has the shape {output.shape} in a batch of {rows} rows")
    longest = max(part.request.length for part in parts) if len(parts) > 1 else 0
    answers, row = [], 0
    for part in parts:
        end, request = row + part.stop - part.start, part.request
        answer = {name: output[row:end] for name, output in outputs.items()}
        if longest and request.padding and request.length < longest:
            for name in answer.keys() & request.padding.outputs.keys():
                before = (slice(None),) * (request.padding.outputs[name] % answer[name].ndim)
                answer[name] = answer[name][(*before, slice(request.length - longest))]
        answers.append(answer)
        row = end
    return answers


def cut_lists(parts: Sequence[Part[Any]], lists: Mapping[str, bytes]) -> list[dict[str, bytes]]:
    """Each part's share of the outputs that are JSON lists with one map for each row."""
    if len(parts) == 1:
        return [dict(lists)]
    ends = list(accumulate(part.stop - part.start for part in parts))
    answers: list[dict[str, bytes]] = [{} for _ in parts]
    for name, text in lists.items():
        rows = json.loads(text)
        if not isinstance(rows, list) or len(rows) != ends[-1]:
            raise Misfit(f"{name!r} is not a list of one map for each of {ends[-1]} rows")
        for answer, (start, end) in zip(answers, pairwise([0, *ends]), strict=True):
            answer[name] = json.dumps(rows[start:end]).encode()
    return answers


def join_lists(pieces: Mapping[int, Mapping[str, bytes]]) -> dict[str, bytes]:
    """The lists of a split request, from those of its pieces, keyed by their first rows."""
    ordered = [pieces[start] for start in sorted(pieces)]
    return {name: b"[%b]" % b", ".join(x[name][1:-1] for x in ordered) for name in ordered[0]}


def place(part: Part[Any], piece: Mapping[str, Array], whole: dict[str, Array]) -> None:
    """Copy one part's outputs into those of its request, which the first part to end makes."""
    for name, rows in piece.items():
        if name not in whole:
            whole[name] = np.empty((part.request.rows, *rows.shape[1:]), rows.dtype)
        if whole[name].shape[1:] != rows.shape[1:]:
            raise Misfit(f"{name!r} has rows of {whole[name].shape[1:]} and of {rows.shape[1:]}")
        whole[name][part.start : part.stop] = rows


def size_of(tensor: Array) -> int:
    """In bytes, as the binary form has it: each string comes after four that give its length."""
    if tensor.dtype.hasobject:
        return sum(4 + len(text.encode()) for text in tensor.flat)
    return tensor.nbytes


def suspects(parts: Sequence[Part[T]], rows: Sequence[int]) -> Sequence[Part[T]]:
    """The parts that hold these rows of a batch, or with no rows the longest. Never none."""
    if not rows:
        longest = max(part.request.length for part in parts)
        return [part for part in parts if part.request.length == longest]
    ends = np.cumsum([part.stop - part.start for part in parts])
    holders = set(np.searchsorted(ends, rows, "right").tolist())
    return [part for number, part in enumerate(parts) if number in holders] or parts

"""Limits on JSON that are checked on its text, since its objects take many times the memory."""

import json
import re
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from fuseline_service.errors import ServiceError
from fuseline_service.settings import Settings
from fuseline_service.tensors.json_codec import parse_json

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_STRINGS_AT_ONCE = 1 << 16
_SOME_STRINGS = re.compile(rb'(?:[^"]*+%b){0,%d}+' % (_STRING.pattern, _STRINGS_AT_ONCE), re.DOTALL)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes, one up or one down
_NO_BRACKET = bytes(set(range(256)) - set(b"[{]}"))
_LIST_BYTES, _OBJECT_BYTES = 96, 240  # of memory, for one that holds a single item
_CONTAINER_BYTES_ALWAYS_ALLOWED = 512 << 20
_TEXT_BYTES_OF_A_LIST = 3  # the least in a tensor of shape [n, 1, 1], whose rows are "[[0]],"
_FLAT = 'send a tensor as {"shape": [...], "data": [...]} with flat data'


def parse_within_limits(body: memoryview, subject: str, limits: Settings) -> Any:
    text = bytes(body)
    check_json(text, subject, limits)
    return parse_json(text, subject)


def check_json(text: bytes, subject: str, limits: Settings) -> None:
    if len(text) > limits.max_elements or _containers(text) > limits.max_json_depth:
        _check(_as_utf8(text), subject, limits)


def memory_of_containers(text: bytes | bytearray) -> int:
    """Two bytes of text can make a list, so a body's length says little of this."""
    return text.count(b"[") * _LIST_BYTES + text.count(b"{") * _OBJECT_BYTES


def too_many_elements(subject: str, noun: str, limits: Settings) -> ServiceError:
    return ServiceError(
        "request_too_large",
        f"{subject} holds more than {limits.max_elements:,} {noun}; send fewer rows at a time, or"
        " numbers as binary tensors under /v2, or raise FUSELINE_MAX_ELEMENTS",
    )


def _check(text: bytes, subject: str, limits: Settings) -> None:
    # Past this many strings, keys included, the count below is over the limit in any case.
    bare = _without_strings(text, 2 * limits.max_elements + 2)
    containers = _containers(bare)
    if containers + bare.count(b",") > limits.max_elements:
        raise too_many_elements(subject, "JSON values", limits)
    as_a_tensor = len(text) // _TEXT_BYTES_OF_A_LIST * _LIST_BYTES
    most = max(limits.max_inflight_bytes, _CONTAINER_BYTES_ALWAYS_ALLOWED, as_a_tensor)
    if memory_of_containers(bare) > most:
        raise ServiceError(
            "request_too_large",
            f"{subject} has lists and objects that would take more than {most:,} bytes; {_FLAT},"
            " or raise FUSELINE_MAX_INFLIGHT_BYTES",
        )
    steps = np.frombuffer(bare.translate(_STEPS, _NO_BRACKET), np.int8)[: 2 * containers]
    if steps.cumsum(dtype=np.int32).max(initial=0) > limits.max_json_depth:
        raise ServiceError(
            "request_too_large",
            f"{subject} is nested more than {limits.max_json_depth} deep; {_FLAT},"
            " or raise FUSELINE_MAX_JSON_DEPTH",
        )


def _without_strings(text: bytes, count: int) -> bytearray:
    """Replace the first `count` strings or more by 0, in steps: `sub` takes 200 bytes a match."""
    bare, end = bytearray(), 0
    for some in islice(_SOME_STRINGS.finditer(text), count // _STRINGS_AT_ONCE + 1):
        if some.end() == end:
            break
        bare += _STRING.sub(b"0", some[0])
        end = some.end()
    bare += memoryview(text)[end:]
    return bare


def _containers(text: bytes | bytearray) -> int:
    return text.count(b"[") + text.count(b"{")


def _as_utf8(text: bytes) -> bytes:
    if not (encoding := json.detect_encoding(text)).startswith("utf-8"):
        with suppress(UnicodeError):  # the parser will say so
            return text.decode(encoding, "surrogatepass").encode("utf-8", "surrogatepass")
    return text

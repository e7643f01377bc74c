"""The gzip and deflate content codings, both ways."""

import re
import zlib
from collections.abc import Iterator, Sequence

from fuseline_service.errors import ServiceError

WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
STEP_BYTES = 1 << 20
_LEVEL = 1  # higher levels gain little on tensors, and take several times as long


def inflate(packed: memoryview, coding: str) -> Iterator[bytes]:
    """In blocks, so that the caller can stop a body that expands without end."""
    stream = zlib.decompressobj(WINDOW_BITS[coding])
    try:
        # The input goes in by steps too, since zlib copies whatever it has not consumed.
        for start in range(0, len(packed), STEP_BYTES):
            rest = bytes(packed[start : start + STEP_BYTES])
            while not stream.eof and (block := stream.decompress(rest, STEP_BYTES)):
                yield block
                rest = stream.unconsumed_tail
            if stream.eof and (stream.unused_data or start + STEP_BYTES < len(packed)):
                raise zlib.error("more bytes follow its end")
        if not stream.eof:
            raise zlib.error("it is cut short")
    except zlib.error as error:
        raise ServiceError("invalid_request", f"the body is not valid {coding}: {error}") from None


def deflate(pieces: Sequence[bytes | memoryview], coding: str) -> list[bytes | memoryview]:
    stream = zlib.compressobj(_LEVEL, wbits=WINDOW_BITS[coding])
    return [*map(stream.compress, pieces), stream.flush()]


def choose_coding(accept_encoding: str) -> str | None:
    """The client's favourite among ours, or None for a plain body."""
    weights = {"identity": 0.0}
    for offer in accept_encoding.lower().replace(" ", "").split(","):
        if found := re.fullmatch(r"(gzip|deflate|identity)(?:;q=([01](?:\.\d*)?))?", offer):
            weights[found[1]] = float(found[2] or 1)
    favourite = max(weights, key=weights.__getitem__)
    return None if favourite == "identity" else favourite

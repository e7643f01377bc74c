"""Frames between processes arrive whole, however the socket cuts them."""

import asyncio

import numpy as np
import pytest

from fuseline_service.processes import frames
from fuseline_service.processes.child import _Receiver


@pytest.mark.parametrize("step", [3, 57, 1000, 1 << 20])
def test_frames_of_any_size_survive_any_cuts(step):
    payloads = [np.random.default_rng(n).bytes(n) for n in (0, 5, 40_000, 1, 70_000, 9, 9)]
    message = frames.Failed("code", "text")
    stream = b"".join(b"".join(frames.encode(message, [memoryview(p)])) for p in payloads)

    async def receive():
        receiver, at = _Receiver(), 0
        while at < len(stream):
            room = receiver.get_buffer(-1)
            piece = stream[at : at + min(step, len(room))]
            room[: len(piece)] = piece
            receiver.buffer_updated(len(piece))
            at += len(piece)
        return [receiver.bodies.get_nowait() for _ in range(receiver.bodies.qsize())]

    decoded = [frames.decode(body, frames.Failed) for body in asyncio.run(receive())]
    assert [(m, bytes(buffer)) for m, (buffer,) in decoded] == [(message, p) for p in payloads]

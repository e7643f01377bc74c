"""Orders of events in a stream that a real client can't bring about on purpose."""

import asyncio
from types import SimpleNamespace

import pytest
from grpc.aio import InternalError

from fuseline_service.api.budget import ByteBudget
from fuseline_service.grpc.inference import Inference
from fuseline_service.grpc.intake import Intake
from fuseline_service.settings import Settings

MIB = 1 << 20


class Answering(Inference):
    """Each request takes a share of the budget, and is answered without a model."""

    async def _infer(self, read, context, share, response):
        await share.grow_to(MIB)


@pytest.mark.parametrize("cancelled_in_clean_up", [False, True])
def test_a_stream_whose_write_fails_ends_as_cancelled_and_holds_nothing(cancelled_in_clean_up):
    budget, requests = ByteBudget(64 * MIB), [b"", b""]
    registry = SimpleNamespace(machine=SimpleNamespace(settings=Settings()))

    async def call():
        handler = asyncio.current_task()

        async def read():
            if requests:
                return requests.pop()
            try:
                await asyncio.Future()
            finally:
                if cancelled_in_clean_up:  # gRPC has now learnt that the client left
                    handler.cancel()

        async def write(encoded):
            assert budget.held
            raise InternalError

        context = SimpleNamespace(read=read, write=write, invocation_metadata=tuple)
        await Answering(registry, budget, Intake(Settings())).stream(context)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(call())
    assert budget.held == 0

"""ModelInfer and ModelStreamInfer."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from grpc.aio import InternalError

from fuseline_service.api.budget import ByteBudget, Share
from fuseline_service.api.infer import infer
from fuseline_service.errors import ServiceError
from fuseline_service.grpc.calls import Context, details_of, explain, header, hold_until_sent
from fuseline_service.grpc.intake import Intake
from fuseline_service.grpc.tensors import read_request, write_response
from fuseline_service.models.registry import ModelRegistry
from fuseline_service.protocol.messages import Proto, message_class

_REQUEST = message_class("inference.ModelInferRequest")
_RESPONSE = message_class("inference.ModelInferResponse")
_STREAM_RESPONSE = message_class("inference.ModelStreamInferResponse")
_AHEAD = 64  # requests of one stream that are read before the first of them is answered
# A client cancels at its deadline, and ours is later by the time that the call took to reach us.
# So a call that is cancelled this near its deadline, and past half its time, has timed out.
_CLOCK_SLACK_SECONDS = 0.25


class Inference:
    def __init__(self, registry: ModelRegistry, budget: ByteBudget, intake: Intake) -> None:
        self._registry, self._budget, self._intake = registry, budget, intake
        self._settings = registry.machine.settings
        self._readers: set[asyncio.Task[None]] = set()
        self._stopping = False

    def stop_streams(self) -> None:
        """Each answers the requests that it has read, and ends."""
        self._stopping = True
        for reader in self._readers:
            reader.cancel()

    async def unary(self, context: Context) -> bytes:
        share, response = Share(self._budget), _RESPONSE()
        try:
            read = partial(self._intake.read_only_message, context)
            await self._infer(read, context, share, response)
            encoded: bytes = response.SerializeToString()
        except BaseException:
            share.release()
            raise
        if share.account:
            task = asyncio.current_task()  # gRPC sends the response in it
            assert task
            hold_until_sent(share, len(encoded), task, self._settings.max_transfer_seconds)
        return encoded

    async def stream(self, context: Context) -> None:
        """Requests run side by side, so that they can share batches, and are answered in order."""
        running: asyncio.Queue[tuple[asyncio.Task[bytes], Share] | None] = asyncio.Queue()
        places = asyncio.Semaphore(_AHEAD)
        # With this header, the first error ends the stream instead of being a response.
        strict = header(context, "triton_grpc_error") == "true"
        unanswered: dict[asyncio.Task[bytes], Share] = {}

        async def read_all() -> None:
            while not self._stopping:
                await places.acquire()
                if not isinstance(data := await context.read(), bytes):  # the stream has ended
                    return
                share = Share(self._budget)
                task = asyncio.create_task(self._streamed([data], context, share, strict))
                unanswered[task] = share
                running.put_nowait((task, share))
                del data

        self._readers.add(reader := asyncio.create_task(read_all()))
        reader.add_done_callback(lambda _: running.put_nowait(None))
        watcher = asyncio.create_task(self._cancel_if_unread(asyncio.current_task(), unanswered))
        try:
            while entry := await running.get():
                await self._send(context, await entry[0], entry[1])
                del unanswered[entry[0]], entry
                places.release()
        except InternalError:  # a write failed because the client left, and gRPC has yet to say so
            raise asyncio.CancelledError from None
        finally:
            self._readers.discard(reader)
            for task in (tasks := (reader, watcher, *unanswered)):
                task.cancel()
            try:
                await asyncio.gather(*tasks, return_exceptions=True)
            finally:  # gRPC may cancel the call during that wait
                for share in unanswered.values():
                    share.release()
        if self._stopping:
            raise ServiceError("not_ready", "the service is stopping; open a new stream")

    async def _cancel_if_unread(
        self, call: asyncio.Task[object] | None, unanswered: Mapping[asyncio.Task[bytes], Share]
    ) -> None:
        """A small response is written with no deadline, but large ones may be waiting behind it."""
        assert call
        previous = None
        while True:
            await asyncio.sleep(self._settings.max_transfer_seconds)
            first = next(iter(unanswered), None)
            writing = first if first and first.done() and not unanswered[first].account else None
            if writing and writing is previous and any(s.account for s in unanswered.values()):
                call.cancel()
            previous = writing

    async def _send(self, context: Context, encoded: bytes, share: Share) -> None:
        if not share.account:
            return await context.write(encoded)
        writing = asyncio.ensure_future(context.write(encoded))
        hold_until_sent(share, len(encoded), writing, self._settings.max_transfer_seconds)
        return await writing

    async def _streamed(
        self, data: list[bytes], context: Context, share: Share, strict: bool
    ) -> bytes:
        """It takes the message out of `data`, so that it is freed once it is parsed."""

        async def take() -> bytes:
            return data.pop()

        answer = _STREAM_RESPONSE()
        try:
            await self._infer(take, context, share, answer.infer_response)
        except Exception as raised:
            if strict:
                raise
            answer.error_message = details_of(explain(raised))
            del answer.infer_response.outputs[:], answer.infer_response.raw_output_contents[:]
        answer.infer_response.parameters["triton_final_response"].bool_param = True
        encoded: bytes = answer.SerializeToString()
        return encoded

    async def _infer(
        self, read: Callable[[], Awaitable[bytes]], context: Context, share: Share, response: Proto
    ) -> None:
        with self._registry.machine.metrics.request() as metrics:
            message = await self._intake.parse(_REQUEST, await read(), share)
            response.model_name, response.id = message.model_name, message.id
            allowed = context.time_remaining()
            request, asked = read_request(message, allowed, self._settings)
            del message
            try:
                result = await infer(self._registry, request, metrics, share)
            except asyncio.CancelledError:
                left = context.time_remaining()
                timed_out = allowed is not None and left <= min(_CLOCK_SLACK_SECONDS, allowed / 2)
                metrics.record(504 if timed_out else 400)
                raise
            write_response(response, result, asked)

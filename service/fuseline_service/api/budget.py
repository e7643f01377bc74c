"""The budget of bytes in flight: what all requests and their answers may hold in memory at once.

A transport opens a `Share` for each request, grows it before it reads, and releases it when the
answer has left.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

from fuseline_service.errors import ServiceError
from fuseline_service.serving.batch_tensors import size_of
from fuseline_service.tensors.raw_codec import Array

# Bytes of memory for each byte of a body. "0.5," becomes a float, a place in a list, an element.
JSON_WEIGHT = 12
BINARY_WEIGHT = 2  # the tensors, and their copy in a batch
STRING_BYTES = 64  # for each string of a tensor, beside its text
SMALL_BYTES = 1 << 16  # not counted, since a connection's own buffers may hold as much

_WAIT_SECONDS = 5


@dataclass
class _Account:
    capacity: int
    held: int = 0


class ByteBudget:
    """Admits a request while any room is left, so that even one larger than the budget is served.

    Small requests have an eighth to themselves, and so never wait behind large ones.
    """

    def __init__(self, limit: int, wait_seconds: float = _WAIT_SECONDS) -> None:
        self._limit, self._wait_seconds = limit, wait_seconds
        self._main, self._reserve = _Account(limit - limit // 8), _Account(limit // 8)
        self._largest_small = limit // 64
        self._answers: dict[Share, int] = {}
        self._waiting: dict[Share, tuple[int, asyncio.Future[None]]] = {}
        # This share may always grow. Otherwise bodies of unknown length could deadlock.
        self._last_admitted: Share | None = None

    @property
    def held(self) -> int:
        return self._main.held + self._reserve.held

    def try_admit(self, share: "Share", size: int) -> bool:
        main = self._main
        if self._fits_reserve(size):
            share.move(self._reserve, size)
        elif main.held < main.capacity or share is self._last_admitted:
            share.move(main, size)
            self._last_admitted = share
        else:
            return False
        return True

    async def admit(self, share: "Share", size: int) -> None:
        admitted = asyncio.get_running_loop().create_future()
        self._waiting[share] = size, admitted
        try:
            await asyncio.wait([admitted], timeout=self._wait_seconds)
        finally:
            self._waiting.pop(share, None)
        if not admitted.done():
            raise self._overloaded("other requests and their answers")

    def resize(self, share: "Share", size: int) -> None:
        """Never waits: the memory is already allocated, so waiting would save none."""
        if size <= share.size:
            share.move(share.account, size)
            self._wake()
        elif not self.try_admit(share, size):
            raise self._overloaded("other requests and their answers")

    def admit_answer(self, share: "Share", size: int) -> None:
        """An answer exists already, so it can't wait. It is dropped only if others pile up."""
        if not self._fits_reserve(size) and sum(self._answers.values()) >= self._limit:
            raise self._overloaded("answers that their clients have yet to read")
        self.count_answer(share, size)

    def count_answer(self, share: "Share", size: int) -> None:
        self._answers[share] = size
        share.move(self._reserve if self._fits_reserve(size) else self._main, size)
        self._wake()

    def release(self, share: "Share") -> None:
        share.move(None, 0)
        self._answers.pop(share, None)
        if self._waiting:
            self._wake()

    def _fits_reserve(self, size: int) -> bool:
        return size <= self._largest_small and self._reserve.held < self._reserve.capacity

    def _wake(self) -> None:
        for share, (size, admitted) in list(self._waiting.items()):
            if self.try_admit(share, size):
                del self._waiting[share]
                admitted.set_result(None)

    def _overloaded(self, holders: str) -> ServiceError:
        return ServiceError(
            "overloaded",
            f"{holders} fill the budget of {self._limit:,} bytes in flight; try again shortly,"
            " or raise FUSELINE_MAX_INFLIGHT_BYTES",
        )


class Share:
    """What one request holds of the budget."""

    __slots__ = ("_budget", "account", "size")

    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        self.account: _Account | None = None
        self.size = 0

    async def grow_to(self, size: int, *, wait: bool = True) -> None:
        """Waits briefly for room, and then raises `overloaded`."""
        if size > SMALL_BYTES and size > self.size and not self._budget.try_admit(self, size):
            if wait:
                await self._budget.admit(self, size)
            else:
                self._budget.resize(self, size)

    def keep_inputs(self, tensors: Iterable[Array]) -> None:
        """Hold decoded tensors in place of the objects of their JSON, or raise `overloaded`."""
        if self.account:
            size = sum(
                size_of(each) * BINARY_WEIGHT + each.dtype.hasobject * each.size * STRING_BYTES
                for each in tensors
            )
            # Tensors may be views of the body, and then all of it stays.
            self._budget.resize(self, max(size, self.size * BINARY_WEIGHT // JSON_WEIGHT))

    def keep_answer(self, size: int) -> None:
        """Hold an answer in place of its request, or raise `overloaded`."""
        if size > SMALL_BYTES:
            self._budget.admit_answer(self, size)

    def count_encoded(self, size: int) -> None:
        """An answer may have grown on its way to the wire."""
        self._budget.count_answer(self, max(size, self.size))

    def release(self) -> None:
        if self.account:
            self._budget.release(self)

    def move(self, account: _Account | None, size: int) -> None:
        """Only `ByteBudget` calls this."""
        if self.account:
            self.account.held -= self.size
        if account:
            account.held += size
        self.account, self.size = account, size

import asyncio

import numpy as np
import pytest

from fuseline_service.api.budget import ByteBudget, Share
from fuseline_service.errors import ServiceError

MIB = 1 << 20


async def admitted(budget, size):
    await (share := Share(budget)).grow_to(size)
    return share


def test_a_request_larger_than_the_budget_is_admitted_and_only_small_ones_join_it():
    async def scenario():
        budget = ByteBudget(64 * MIB, wait_seconds=0)
        shares = [await admitted(budget, size) for size in (500 * MIB, *[MIB] * 8)]
        for size in (MIB, 2 * MIB):
            with pytest.raises(ServiceError, match="FUSELINE_MAX_INFLIGHT_BYTES"):
                await admitted(budget, size)
        for share in shares:
            share.release()
        assert budget.held == 0

    asyncio.run(scenario())


def test_waiting_requests_are_admitted_in_order_but_for_those_that_gave_up():
    async def scenario():
        budget = ByteBudget(64 * MIB, wait_seconds=90)
        first = await admitted(budget, 60 * MIB)
        gone, second, third = (asyncio.create_task(admitted(budget, n * MIB)) for n in (70, 80, 9))
        await asyncio.sleep(0)
        gone.cancel()
        await asyncio.wait([gone])
        first.release()
        assert budget.held == 80 * MIB
        (await second).release()
        assert (await third).size == budget.held == 9 * MIB

    asyncio.run(scenario())


def test_bodies_of_unknown_length_never_all_wait_for_each_other():
    async def read(budget):
        share = Share(budget)
        for size in range(1, 41):
            await share.grow_to(size * MIB)
            await asyncio.sleep(0)
        held = budget.held
        share.release()
        return held

    async def scenario():
        budget = ByteBudget(64 * MIB, wait_seconds=90)
        assert max(await asyncio.gather(*(read(budget) for _ in range(20)))) <= (64 + 40) * MIB

    asyncio.run(scenario())


def test_a_large_answer_is_dropped_only_while_unread_ones_fill_the_budget():
    budget = ByteBudget(64 * MIB)
    (unread := Share(budget)).keep_answer(100 * MIB)
    Share(budget).keep_answer(MIB)
    with pytest.raises(ServiceError, match="yet to read"):
        Share(budget).keep_answer(2 * MIB)
    unread.release()
    Share(budget).keep_answer(2 * MIB)
    assert budget.held == 3 * MIB


def test_decoded_inputs_count_for_what_they_hold():
    async def scenario():
        budget = ByteBudget(64 * MIB, wait_seconds=90)
        numbers = await admitted(budget, 60 * MIB)
        waiting = asyncio.create_task(admitted(budget, 2 * MIB))
        await asyncio.sleep(0)
        numbers.keep_inputs([np.zeros(6 * MIB, np.uint8)])
        assert budget.held == 14 * MIB
        strings, short = await waiting, np.full(MIB, "ab", object)
        strings.keep_inputs([short])
        assert strings.size > 64 * MIB
        with pytest.raises(ServiceError, match="FUSELINE_MAX_INFLIGHT_BYTES"):
            numbers.keep_inputs([short])
        numbers.release()
        strings.release()
        assert budget.held == 0

    asyncio.run(scenario())

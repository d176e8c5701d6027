import asyncio

from slotwise.request.flight import Flight
from slotwise_protocol.errors import SlotwiseError


async def test_of_many_items_that_meet_a_full_queue_only_one_polls_it():
    is_full, begun, tries = asyncio.Event(), asyncio.Barrier(101), []

    async def work(item, position):
        tries.append(item)
        if len(tries) <= 100:
            await begun.wait()
        if len(tries) == 103:
            is_full.clear()
        if is_full.is_set():
            raise SlotwiseError.queue_full()
        return item

    async def read():
        return [each async for each in Flight(work, range(100), lambda: 100).results()]

    reading = asyncio.create_task(read())
    is_full.set()
    await begun.wait()
    while len(tries) == 100:
        await asyncio.sleep(0)
    await asyncio.sleep(0)
    assert len(tries) < 103
    assert sorted(await reading) == list(range(100))

"""Keeps a bounded number of rows at the model. They end in any order."""

from collections.abc import Awaitable, Callable, Iterable

import anyio
import anyio.lowlevel

from slotwise.jobs.task import Attempt, Demand

# Both for each runner.
MAX_ROWS = 512  # twice the most slots, so that a freed slot finds a row waiting
MAX_BYTES = 96 << 20  # well under the supervisor's own limit


async def fly(
    agenda: Iterable[tuple[Attempt, Demand]],
    work: Callable[[Attempt], Awaitable[None]],
    max_choices: int,
    runners: Callable[[], int] = lambda: 1,
) -> None:
    """The first error cancels the rest, and is raised as it is."""
    rows = choices = size_bytes = 0
    landed = anyio.Event()

    async def carry(attempt: Attempt, demand: Demand) -> None:
        nonlocal rows, choices, size_bytes
        await work(attempt)
        rows -= 1
        choices -= demand.choices
        size_bytes -= demand.size_bytes
        landed.set()

    def is_full() -> bool:
        share = max(rows / MAX_ROWS, choices / max_choices, size_bytes / MAX_BYTES)
        return share > 1 and share > runners()

    try:
        async with anyio.create_task_group() as tasks:
            for attempt, demand in agenda:
                await anyio.lowlevel.checkpoint()
                rows += 1
                choices += demand.choices
                size_bytes += demand.size_bytes
                while rows > 1 and is_full():
                    landed = anyio.Event()
                    await landed.wait()
                tasks.start_soon(carry, attempt, demand)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None

"""Closed-loop clients on one event loop. They note when text arrives, and do little else."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter

import aiohttp

from loadtest.race.dialects import Dialect
from loadtest.race.workloads import Request, Workload
from loadtest.wholeness import NotWhole, Usage, excerpt

# The intruder comes once this share of the stream has passed, and its speed has settled.
_CALM_SHARE = 1 / 8


class Overtime(Exception):
    """The answers were not all in at the limit."""


@dataclass(frozen=True)
class Reply:
    request: Request
    sent_at: float
    # Only chunks with text: servers differ in whether they send the others.
    chunks_at: list[float]
    ended_at: float
    text: str
    usage: Usage


async def drive(url: str, dialect: Dialect, workload: Workload, limit_s: float) -> list[Reply]:
    """Raises NotWhole at the first bad answer, and Overtime at the limit."""
    replies: list[Reply] = []
    intruders = [workload.intruder] if workload.intruder else []

    async def client(requests: Iterator[Request]) -> None:
        for request in requests:
            replies.append(await _ask(session, url, dialect, request, intrude))

    def intrude(share: float) -> None:
        if intruders and share >= _CALM_SHARE:
            group.create_task(client(iter([intruders.pop()])))

    # A connection for each request: a server may close an idle one just as it is used again.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout()
    ) as session:
        try:
            async with asyncio.timeout(limit_s), asyncio.TaskGroup() as group:
                queue = iter(workload.requests)
                for _ in range(workload.clients):
                    group.create_task(client(queue))
        except* NotWhole as faults:
            raise faults.exceptions[0] from None
        except* TimeoutError:
            raise Overtime from None
    if intruders:
        raise NotWhole("the stream had too little text to interrupt")
    return replies


async def _ask(
    session: aiohttp.ClientSession,
    url: str,
    dialect: Dialect,
    request: Request,
    progress: Callable[[float], None],
) -> Reply:
    answer, chunks_at, sent_at = dialect.answer(request), list[float](), perf_counter()
    try:
        async with session.post(url + dialect.path, json=dialect.body(request)) as response:
            if response.status != 200:
                raise NotWhole(f"HTTP {response.status}: {excerpt(await response.read())}")
            async for data in response.content.iter_any():
                answer.feed(data)
                chunks_at += [perf_counter()] * (len(answer.texts) - len(chunks_at))
                progress(len(chunks_at) / request.max_tokens)
    except (aiohttp.ClientError, OSError) as error:
        raise NotWhole(f"{type(error).__name__}: {error}") from None
    usage = answer.finish()
    if usage.prompt_tokens != (length := len(request.prompt.tokens)):
        raise NotWhole(f"a prompt of {length} tokens was read as {usage.prompt_tokens}")
    return Reply(request, sent_at, chunks_at, perf_counter(), "".join(answer.texts), usage)

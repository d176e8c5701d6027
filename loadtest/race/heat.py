"""One run: a cold start, a warm-up request, the workload, and its figures."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import pairwise

import psutil

from loadtest.background import Background
from loadtest.figures import Spread
from loadtest.program import Program
from loadtest.race.clients import Overtime, Reply, drive
from loadtest.race.contenders import Started
from loadtest.race.runs import Run
from loadtest.race.workloads import Request, Workload
from loadtest.server import Metrics, Server
from loadtest.wholeness import NotWhole

_WARM_UP_S = 600.0
_MEMORY_PERIOD_S = 0.25
_LEAST_COPIED = 0.8


class _Memory(Background):
    """Walks the process tree only once, since that reads every process on the machine."""

    def __init__(self, program: Program) -> None:
        self._tree = program.tree()
        self.peak_bytes = 0

    def run(self) -> None:
        self._sample()
        while self.pause(_MEMORY_PERIOD_S):
            self._sample()
        self._sample()

    def _sample(self) -> None:
        total = 0
        for process in self._tree:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        self.peak_bytes = max(self.peak_bytes, total)


def measure(started: Started, workload: Workload, limit_s: float, run: Run) -> None:
    """Fills in the run's figures. Raises NotWhole, or Overtime at the limit."""
    program, url, dialect = started
    _warm_up(started, workload)
    before = program.metrics() if isinstance(program, Server) else None
    with _Memory(program) as memory:
        replies = asyncio.run(drive(url, dialect, workload, limit_s))
    run.peak_bytes = memory.peak_bytes
    add_replies(run, workload, replies)
    if before and isinstance(program, Server):
        _add_metrics(run, before, program.metrics())


def time_intruder_alone(started: Started, workload: Workload, limit_s: float) -> float:
    assert workload.intruder
    _warm_up(started, workload)
    return _time_alone(started, workload, workload.intruder, limit_s)


def _warm_up(started: Started, workload: Workload) -> None:
    try:
        _time_alone(started, workload, workload.warm_up, _WARM_UP_S)
    except Overtime:
        raise NotWhole("the warm-up request was not answered") from None


def _time_alone(started: Started, workload: Workload, request: Request, limit_s: float) -> float:
    alone = replace(workload, requests=[request], intruder=None)
    (reply,) = asyncio.run(drive(started.url, started.dialect, alone, limit_s))
    return reply.ended_at - reply.sent_at


def add_replies(run: Run, workload: Workload, replies: list[Reply]) -> None:
    run.took_s = max(r.ended_at for r in replies) - min(r.sent_at for r in replies)
    run.output_tokens = sum(r.usage.completion_tokens for r in replies)
    run.chunks = sum(len(r.chunks_at) for r in replies)
    if all(r.usage.cached_tokens is not None for r in replies):
        usages = (r.usage for r in replies)
        run.prefilled_tokens = sum(u.prompt_tokens - (u.cached_tokens or 0) for u in usages)
    run.first_token_s = Spread.of(min(r.chunks_at, default=r.ended_at) - r.sent_at for r in replies)
    run.gap_s = Spread.of(b - a for r in replies for a, b in pairwise(r.chunks_at))
    if workload.intruder:
        stream, intruder = sorted(replies, key=lambda reply: reply.sent_at)
        if stream.chunks_at[-1] < intruder.ended_at:
            raise NotWhole("the stream ended before the long prompt did")
        run.prompt_beside_s = intruder.ended_at - intruder.sent_at
        gaps = pairwise(stream.chunks_at)
        run.stall_s = max(b - a for a, b in gaps if b > intruder.sent_at and a < intruder.ended_at)
    if shares := [_copied_share(r) for r in replies if r.request.original]:
        run.copied_share = min(shares)
        if run.copied_share < _LEAST_COPIED:
            raise NotWhole(f"the model copied only {run.copied_share:.0%} of an answer")


def _copied_share(reply: Reply) -> float:
    """Words that follow the original in order, so that a loop over one phrase does not count."""
    words = reply.text.split()
    matcher = SequenceMatcher(None, words, reply.request.original.split(), autojunk=False)
    return sum(b.size for b in matcher.get_matching_blocks() if b.size > 2) / max(1, len(words))


def _add_metrics(run: Run, before: Metrics, after: Metrics) -> None:
    def grown(name: str) -> float:
        return after.total(f"{name}_total") - before.total(f"{name}_total")

    if grown("restarts"):
        raise NotWhole("the runner was restarted")
    run.outside_share = 1 - grown("decode_seconds") / run.took_s
    run.steps = round(grown("steps"))
    run.computed_tokens = round(grown("computed_tokens"))
    run.preemptions = round(grown("preemptions"))
    run.pool = after.count("cells")

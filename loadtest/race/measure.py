"""One run on a server with a cold cache: a warm-up request, the workload, and its figures."""

import math
from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from functools import partial
from itertools import pairwise

from gevent.pool import Group  # type: ignore[import-untyped]

from loadtest.answers import NotWhole
from loadtest.client import LoadClient, Outcome
from loadtest.figures import Percentiles
from loadtest.monitor import rss_bytes, sampling
from loadtest.prompts import LoadRequest
from loadtest.race.results import RunFigures
from loadtest.race.workloads import Workload
from loadtest.servers import MetricsSnapshot, ServerProcess, SlotwiseProcess

_WARM_UP_S = 600.0
_MEMORY_PERIOD_S = 0.25
_LEAST_COPIED = 0.8
# The long prompt comes once this share of the stream has passed, and its speed has settled.
_SETTLED_SHARE = 1 / 8


class TimeLimitReached(Exception):
    """The answers were not all in at the limit."""


def measure(
    server: ServerProcess, client: LoadClient, workload: Workload, limit_s: float, run: RunFigures
) -> None:
    """Fills in the run's figures. Raises NotWhole, or TimeLimitReached at the limit."""
    _warm_up(client, workload)
    before = server.metrics() if isinstance(server, SlotwiseProcess) else None
    # The tree is walked only once, since that reads every process on the machine.
    with sampling(partial(rss_bytes, server.tree()), _MEMORY_PERIOD_S) as samples:
        outcomes = send_all(client, workload, limit_s)
    run.peak_bytes = max(samples)
    add_outcomes(run, workload, outcomes)
    if before and isinstance(server, SlotwiseProcess):
        _add_metrics(run, before, server.metrics())


def time_long_prompt_alone(client: LoadClient, workload: Workload, limit_s: float) -> float:
    assert workload.long_prompt
    _warm_up(client, workload)
    alone = replace(workload, requests=[workload.long_prompt], long_prompt=None)
    (outcome,) = send_all(client, alone, limit_s)
    return outcome.ended_at - outcome.opened_at


def _warm_up(client: LoadClient, workload: Workload) -> None:
    outcome = replace(client, deadline_s=_WARM_UP_S).ask(workload.warm_up)
    if outcome.verdict != "whole":
        raise NotWhole(f"the warm-up request failed: {outcome.reason}")


def send_all(client: LoadClient, workload: Workload, limit_s: float) -> list[Outcome]:
    """Each client sends its next request when its last one ends. The first fault ends them all."""
    outcomes: list[Outcome] = []
    unsent = [workload.long_prompt] if workload.long_prompt else []
    clients = Group()
    # The run has one limit. A timer on every read would cost CPU time that the servers need.
    client = replace(client, deadline_s=math.inf)

    def send(requests: Iterator[LoadRequest]) -> None:
        for request in requests:
            outcomes.append(outcome := client.ask(request, on_chunk=send_long_prompt))
            if outcome.verdict != "whole":
                clients.kill(block=False)
                return

    def send_long_prompt(chunks: int) -> None:
        if unsent and chunks >= _SETTLED_SHARE * workload.requests[0].max_tokens:
            clients.spawn(send, iter([unsent.pop()]))

    queue = iter(workload.requests)
    try:
        for _ in range(workload.clients):
            clients.spawn(send, queue)
        if not clients.join(limit_s, raise_error=True):
            raise TimeLimitReached
    finally:
        clients.kill()
    if reasons := [outcome.reason for outcome in outcomes if outcome.verdict != "whole"]:
        raise NotWhole(reasons[0])
    if unsent:
        raise NotWhole("the stream had too little text to interrupt")
    return outcomes


def add_outcomes(run: RunFigures, workload: Workload, outcomes: list[Outcome]) -> None:
    """Times count from before the connection, so that a wait in the listen queue shows."""
    run.took_s = max(o.ended_at for o in outcomes) - min(o.opened_at for o in outcomes)
    run.output_tokens = sum(o.output_tokens for o in outcomes)
    run.chunks = sum(len(o.chunks_at) for o in outcomes)
    if all(o.cached_tokens is not None for o in outcomes):
        run.prefilled_tokens = sum(o.prompt_tokens - (o.cached_tokens or 0) for o in outcomes)
    waits_s = (min(o.chunks_at, default=o.ended_at) - o.opened_at for o in outcomes)
    run.first_token_s = Percentiles.of(waits_s)
    run.gap_s = Percentiles.of(b - a for o in outcomes for a, b in pairwise(o.chunks_at))
    if workload.long_prompt:
        stream, long = sorted(outcomes, key=lambda outcome: outcome.opened_at)
        if stream.chunks_at[-1] < long.ended_at:
            raise NotWhole("the stream ended before the long prompt did")
        run.prompt_beside_s = long.ended_at - long.opened_at
        gaps = pairwise(stream.chunks_at)
        run.stall_s = max(b - a for a, b in gaps if b > long.opened_at and a < long.ended_at)
    if originals := {r.number: r.original for r in workload.requests if r.original}:
        run.copied_share = min(_copied_share(o.text, originals[o.number]) for o in outcomes)
        if run.copied_share < _LEAST_COPIED:
            raise NotWhole(f"the model copied only {run.copied_share:.0%} of an answer")


def _copied_share(text: str, original: str) -> float:
    """Words that follow the original in order, so that a loop over one phrase does not count."""
    words = text.split()
    matcher = SequenceMatcher(None, words, original.split(), autojunk=False)
    return sum(b.size for b in matcher.get_matching_blocks() if b.size > 2) / max(1, len(words))


def _add_metrics(run: RunFigures, before: MetricsSnapshot, after: MetricsSnapshot) -> None:
    def grown(name: str) -> float:
        return after.total(f"{name}_total") - before.total(f"{name}_total")

    if grown("restarts"):
        raise NotWhole("the runner was restarted")
    run.outside_share = 1 - grown("decode_seconds") / run.took_s
    run.steps = round(grown("steps"))
    run.computed_tokens = round(grown("computed_tokens"))
    run.preemptions = round(grown("preemptions"))
    run.pool = after.count("cells")

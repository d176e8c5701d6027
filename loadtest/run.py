"""One load test from end to end: serve, plan, load, settle, report."""

import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from random import Random

from loadtest.chaos import Chaos
from loadtest.endpoint import NETWORK_ERRORS
from loadtest.figures import Aftermath, Traffic, Vitals, cells_wanted
from loadtest.generator import Plan, generate
from loadtest.monitor import Monitor, sample
from loadtest.prose import prose
from loadtest.report import Report
from loadtest.server import Server, serving
from loadtest.workloads import Workload

# A burst tests the queue, so each of its requests is little work for the model.
BURST_SIZES = {"prompt_tokens": "3-5", "output_tokens": "2-4", "shared_tokens": 32}
# Longer than a server on its defaults takes to replace a runner that was frozen at the very end.
_SETTLE_S = 120.0
_POLL_S = 0.1
_SAMPLE_CHARS = 4000


def run(options: Namespace, serve_flags: Sequence[str], folder: Path) -> Report:
    with serving(options.model, serve_flags, options.api_key, folder / "server.log") as server:
        model, pool = server.model()["name"], server.metrics().count("cells")
        plan = _plan(options, pool, _chars_per_token(server, model))
        print(f"sending {plan.users:,} users to {server.endpoint.url}", file=sys.stderr)
        rest = sample(server)
        with Monitor(server) as monitor:
            with Chaos(server, options.chaos, options.freeze_every) as chaos:
                outcomes, completed = generate(
                    plan, server.endpoint, model, folder, lambda: server.alive
                )
            aftermath = _settle(server, chaos.kills + chaos.freezes)
            # The last sample of memory is of a server at rest.
            time.sleep(options.rest)
    began = min(outcome.opened_at for outcome in outcomes)
    ended = max(outcome.ended_at or began for outcome in outcomes)
    if plan.duration_s:
        # After its time is up, a soak only drains.
        ended = min(ended, began + plan.duration_s)
    return Report(
        model=model,
        pool=pool,
        pool_multiple=cells_wanted(outcomes, plan.workload, began, ended) / pool,
        plan=plan,
        completed=completed,
        traffic=Traffic.of(outcomes),
        vitals=Vitals.of(rest, monitor.samples, began, ended),
        chaos_s=options.chaos,
        kills=chaos.kills,
        freezes=chaos.freezes,
        aftermath=aftermath,
    )


def _chars_per_token(server: Server, model: str) -> float:
    body = {"model": model, "prompt": prose(Random(0), _SAMPLE_CHARS), "add_special_tokens": False}
    return round(_SAMPLE_CHARS / len(server.endpoint.json("/tokenize", body)["tokens"]), 2)


def _plan(options: Namespace, pool: int, chars_per_token: float) -> Plan:
    sizes = BURST_SIZES if options.burst else {}
    workload = Workload.of(options, chars_per_token=chars_per_token, **sizes)
    if options.burst:
        return Plan(workload, options.burst, options.deadline)
    users = options.users or workload.users_wanting(options.pool_multiple * pool)
    return Plan(workload, users, options.deadline, options.soak, options.requests)


def _settle(server: Server, restarts: int) -> Aftermath | None:
    aftermath, limit = None, time.monotonic() + _SETTLE_S
    while server.alive and time.monotonic() < limit:
        with suppress(*NETWORK_ERRORS):
            aftermath = Aftermath.of(server.metrics())
            if aftermath.idle and aftermath.restarts >= restarts:
                break
        time.sleep(_POLL_S)
    return aftermath if server.alive else None

"""Prometheus metrics. Reading them never counts as using a model."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from slotwise.api.dashboard.waits import running_at
from slotwise.supervisor.backlog import RingBuffer
from slotwise.supervisor.manager import ModelManager
from slotwise.supervisor.supervisor import RequestStream, Supervisor
from slotwise_protocol.errors import SlotwiseError

_MAX_SAMPLES = 1000
_RECENT_S = 300.0

_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)

_GAUGES = {
    "ready": "How many of the model's runners are up.",
    "queue_requests": "Requests that wait or run.",
    "queue_bytes": "The size of those requests.",
    "waiting_sequences": "Sequences and inputs that wait for their turn.",
    "slots": "Slots, by state.",
    "cells": "Cells of the KV pool, by state.",
}
_COUNTERS = {
    "steps": "Batches decoded.",
    "computed_tokens": "Tokens that went through the model, of any input or answer.",
    "cached_tokens": "Prompt tokens that were found in the pool.",
    "generated_tokens": "Tokens sampled.",
    "preemptions": "Times that a running sequence had to pause.",
    "decode_seconds": "Time inside llama_decode.",
    "restarts": "Runners replaced after a crash or a stall.",
}


class Latency:
    def __init__(self) -> None:
        self._noted_at, self._took_s = RingBuffer(_MAX_SAMPLES), RingBuffer(_MAX_SAMPLES)

    def note(self, took_s: float) -> None:
        self._noted_at.append(time.monotonic())
        self._took_s.append(took_s)

    def summary(self) -> dict[str, float] | None:
        since = time.monotonic() - _RECENT_S
        samples = zip(self._noted_at, self._took_s, strict=True)
        times_s = sorted(took_s for at, took_s in samples if at > since)
        if not (count := len(times_s)):
            return None
        median_s, p99_s = (times_s[math.ceil(count * share) - 1] for share in (0.5, 0.99))
        return {"count": count, "median_s": median_s, "p99_s": p99_s}


@dataclass
class Timeline:
    """When a request that has no stream got how far, by the monotonic clock."""

    submitted_at: float
    ended_at: float | None = None
    error: SlotwiseError | None = None
    started_at: float | None = None
    first_token_at: float | None = None


class Metrics(Collector):
    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.responses = self._counter("responses", "HTTP responses.", "route", "status")
        self._requests = self._counter("requests", "Requests to a model.", "model", "outcome")
        self._queued = self._histogram("queue_seconds", "From arrival to the first step.")
        self._first = self._histogram("first_token_seconds", "From arrival to the first token.")
        self._whole = self._histogram("request_seconds", "From arrival to a whole answer.")
        # When a request was last turned away for want of room.
        self.refused_at = -math.inf
        # By model.
        self.recent_first = defaultdict[str, Latency](Latency)
        self.recent_whole = defaultdict[str, Latency](Latency)

    def observe(self, model: str, timeline: Timeline | RequestStream) -> None:
        self._requests.labels(model, timeline.error.code.value if timeline.error else "ok").inc()
        for histogram, recent, moment in (
            (self._queued, None, timeline.started_at),
            (self._first, self.recent_first, timeline.first_token_at),
            (self._whole, self.recent_whole, None if timeline.error else timeline.ended_at),
        ):
            if moment is not None:
                histogram.labels(model).observe(took_s := moment - timeline.submitted_at)
                if recent is not None:
                    recent[model].note(took_s)

    def collect(self) -> Iterator[Metric]:
        families = {
            name: kind(f"slotwise_{name}", text)
            for kind, names in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS))
            for name, text in names.items()
        }
        # While a model reloads, it has two residents. The older one has the runner.
        residents = {r.model.name: r for r in reversed(self._manager.residents)}
        for model, resident in residents.items():
            for name, labels, value in _readings(resident.supervisor):
                suffix = "_total" if name in _COUNTERS else ""
                labels["model"] = model
                families[name].add_sample(f"slotwise_{name}{suffix}", labels, value)
        yield from families.values()

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"slotwise_{name}", text, labels, registry=self.registry)

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(
            f"slotwise_{name}", text, ["model"], buckets=_BUCKETS_S, registry=self.registry
        )


def _readings(supervisor: Supervisor) -> Iterator[tuple[str, dict[str, str], float]]:
    stats, runners = supervisor.stats, supervisor.runners
    running = sum(map(running_at, supervisor.replicas))
    plain = {
        "ready": sum(replica.state == "ready" for replica in supervisor.replicas),
        "queue_requests": len(supervisor.backlog.calls),
        "queue_bytes": supervisor.backlog.size_bytes,
        "waiting_sequences": max(0, supervisor.backlog.choices - running),
        "decode_seconds": stats.decode_s,
        "restarts": supervisor.restarts,
    }
    for name in _COUNTERS.keys() - plain.keys():
        plain[name] = getattr(stats, name)
    yield from ((name, {}, value) for name, value in plain.items())
    if any(each.pool for each in runners):
        for name, total, used, cached in (
            ("slots", sum(each.slots for each in runners), stats.running, stats.cached_slots),
            ("cells", sum(each.pool for each in runners), stats.running_cells, stats.cached_cells),
        ):
            states = {"running": used, "cached": cached, "free": total - used - cached}
            yield from ((name, {"state": state}, value) for state, value in states.items())

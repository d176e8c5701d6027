"""Turns outcomes, samples and metrics into the figures of a report."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import median
from typing import Self, get_args

from loadtest.monitor import Sample
from loadtest.outcomes import Outcome, Verdict
from loadtest.server import Metrics
from loadtest.workloads import Workload

SLOW_HEALTH_S = 0.1


@dataclass(frozen=True)
class Spread:
    count: int
    median: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Self | None:
        if not (known := sorted(value for value in values if value is not None)):
            return None
        return cls(len(known), median(known), known[math.ceil(0.99 * len(known)) - 1], known[-1])


@dataclass(frozen=True)
class Traffic:
    """What the clients saw."""

    requests: int
    verdicts: dict[str, int]
    losses: dict[str, int]
    took_s: float
    sent_within_s: float
    most_open: int
    prompt_tokens: int
    output_tokens: int
    first_token_s: Spread | None
    whole_answer_s: Spread | None

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> Self:
        sends = [o.sent_at for o in outcomes if o.sent_at is not None]
        ends = [o.ended_at for o in outcomes if o.sent_at is not None and o.ended_at]
        changes = [(o.opened_at, 1) for o in outcomes if o.sent_at is not None]
        changes += [(end, -1) for end in ends]
        whole = [o for o in outcomes if o.verdict == "whole"]
        return cls(
            requests=len(outcomes),
            verdicts={v: sum(o.verdict == v for o in outcomes) for v in get_args(Verdict)},
            losses=dict(Counter(o.reason for o in outcomes if o.verdict == "lost").most_common()),
            took_s=max(ends, default=0) - min(sends, default=0),
            sent_within_s=max(sends, default=0) - min(sends, default=0),
            most_open=max(accumulate(change for _, change in sorted(changes)), default=0),
            prompt_tokens=sum(o.prompt_tokens for o in whole),
            output_tokens=sum(o.output_tokens for o in whole),
            first_token_s=Spread.of(o.first_token_s for o in outcomes),
            whole_answer_s=Spread.of(
                o.ended_at - o.sent_at for o in whole if o.ended_at and o.sent_at
            ),
        )


@dataclass(frozen=True)
class Vitals:
    """What the monitor saw."""

    health_s: Spread | None
    health_slow: int
    health_unanswered: int
    most_requests: int
    rss_mb: dict[str, float]

    @classmethod
    def of(cls, rest: Sample, samples: Sequence[Sample], began: float, ended: float) -> Self:
        """Early is the second tenth of the time from `began` to `ended`, and late is the last."""

        def tenth(index: int) -> list[Sample]:
            since, until = (began + (ended - began) * i / 10 for i in (index, index + 1))
            return [sample for sample in samples if since <= sample.at <= until]

        peak = max((rest, *samples), key=lambda sample: sample.rss_bytes)
        phases = {"rest": [rest], "early": tenth(1), "late": tenth(9), "peak": [peak]}
        return cls(
            health_s=Spread.of(sample.health_s for sample in samples if sample.at >= began),
            health_slow=sum(sample.health_s > SLOW_HEALTH_S for sample in samples),
            health_unanswered=sum(not sample.answered for sample in samples),
            most_requests=max(sample.requests for sample in (rest, *samples)),
            rss_mb={
                name: median(sample.rss_bytes for sample in phase) / 1e6
                for name, phase in (phases | {"after": list(samples[-1:])}).items()
                # A dead process has no memory to show.
                if phase and phase[-1].rss_bytes
            },
        )


@dataclass(frozen=True)
class Aftermath:
    """What /metrics says once the load is over."""

    restarts: int
    preemptions: int
    queue_requests: int
    running_cells: int
    ready: bool
    left_queued: int
    left_in_prefill: int
    left_in_decode: int

    @classmethod
    def of(cls, metrics: Metrics) -> Self:
        # A request that is cut short is missing from the histograms of the stages after that.
        stages = ("queue_seconds", "first_token_seconds", "request_seconds")
        begun, answering, whole = (metrics.count(f"{stage}_count") for stage in stages)
        return cls(
            restarts=metrics.count("restarts_total"),
            preemptions=metrics.count("preemptions_total"),
            queue_requests=metrics.count("queue_requests"),
            running_cells=metrics.count("cells", state="running"),
            ready=bool(metrics.count("ready")),
            left_queued=metrics.count("requests_total") - begun,
            left_in_prefill=begun - answering,
            left_in_decode=answering - whole,
        )

    @property
    def idle(self) -> bool:
        return self.ready and not self.queue_requests and not self.running_cells


def cells_wanted(
    outcomes: Iterable[Outcome], workload: Workload, began: float, ended: float
) -> float:
    """By the open requests that ended whole, on average from `began` to `ended`."""
    cell_seconds = sum(
        workload.cells(o.kind, o.number) * max(0, min(o.ended_at, ended) - o.opened_at)
        for o in outcomes
        if o.verdict == "whole" and o.ended_at
    )
    return cell_seconds / (ended - began) if ended > began else 0.0

"""A run's figures, what in them fails the run, and how they are printed."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

import msgspec

from loadtest.figures import SLOW_HEALTH_S, Aftermath, Spread, Traffic, Vitals
from loadtest.generator import Plan

_LOSSES_SHOWN = 5


@dataclass(frozen=True)
class Report:
    model: str
    pool: int
    pool_multiple: float
    plan: Plan
    completed: bool
    traffic: Traffic
    vitals: Vitals
    chaos_s: float | None
    kills: int
    freezes: int
    # None if the server was gone.
    aftermath: Aftermath | None

    def failures(self) -> Iterator[str]:
        traffic, after = self.traffic, self.aftermath
        if lost := traffic.verdicts["lost"]:
            yield f"{lost:,} of {traffic.requests:,} requests were lost"
        if not traffic.verdicts["whole"]:
            yield "no answer was whole"
        if not self.completed:
            yield "the load generator did not run to its end"
        if self.plan.duration_s is None and traffic.most_open < self.plan.users:
            yield f"only {traffic.most_open:,} requests were open at once"
        if self.vitals.health_unanswered:
            yield f"{self.vitals.health_unanswered:,} calls of /health got no answer"
        if self.chaos_s and not self.kills:
            yield "the load ended before the first kill"
        if after is None:
            yield "the server died or stopped answering"
            return
        if after.restarts < self.kills + self.freezes:
            yield f"{after.restarts} restarts for {self.kills + self.freezes} kills and freezes"
        if not after.idle:
            yield "the server did not return to idle"

    def json(self) -> str:
        figures = asdict(self) | {"failures": list(self.failures())}
        return msgspec.json.format(msgspec.json.encode(figures)).decode()

    def text(self) -> str:
        verdict = [("FAILED", failure) for failure in self.failures()] or [("PASSED", "")]
        return "\n".join(f"{name:<14}{text}".rstrip() for name, text in (*self._rows(), *verdict))

    def _rows(self) -> Iterator[tuple[str, str]]:
        plan, traffic, vitals = self.plan, self.traffic, self.vitals
        shape = "burst" if plan.duration_s is None else "soak"
        yield shape, f"{plan.users:,} users on {self.model}, {traffic.took_s:.1f} s"
        yield "pool", f"{self.pool:,} cells; the load wanted {self.pool_multiple:.1f} times that"
        verdicts = ", ".join(f"{count:,} {name}" for name, count in traffic.verdicts.items())
        yield "requests", f"{traffic.requests:,}: {verdicts}"
        for reason, count in list(traffic.losses.items())[:_LOSSES_SHOWN]:
            yield "  lost", f"{count:,}: {reason}"
        sent = f", sent within {traffic.sent_within_s:.2f} s" if shape == "burst" else ""
        held = f"the server's queue peaked at {vitals.most_requests:,}"
        yield "open at once", f"{traffic.most_open:,}{sent}; {held}"
        yield "tokens", f"{traffic.prompt_tokens:,} in, {traffic.output_tokens:,} out"
        yield "first token", _spread(traffic.first_token_s, 1, "s")
        yield "whole answer", _spread(traffic.whole_answer_s, 1, "s")
        slow = f"{vitals.health_slow:,} over {1000 * SLOW_HEALTH_S:.0f} ms"
        yield "/health", f"{_spread(vitals.health_s, 1000, 'ms')}; {slow}"
        yield (
            "server RSS",
            ", ".join(f"{name} {mb:.1f}" for name, mb in vitals.rss_mb.items()) + " MB",
        )
        if after := self.aftermath:
            stages = f"{after.left_queued:,} queued, {after.left_in_prefill:,} in prefill"
            yield "ended early", f"{stages}, {after.left_in_decode:,} in decode"
            chaos = f"{self.kills} kills, {self.freezes} freezes, {after.restarts} restarts"
            yield "runner", f"{chaos}, {after.preemptions:,} preemptions"
            yield (
                "afterwards",
                f"{after.queue_requests} queued, {after.running_cells} running cells",
            )


def _spread(spread: Spread | None, scale: int, unit: str) -> str:
    if spread is None:
        return "none"
    figures = (f"{name} {scale * getattr(spread, name):.2f}" for name in ("median", "p99", "max"))
    return f"{', '.join(figures)} {unit} of {spread.count:,}"

"""Why a model's sequences wait."""

import time
from collections import Counter
from typing import Literal

from slotwise.supervisor.call import Call
from slotwise.supervisor.manager import ModelManager, ResidentModel
from slotwise.supervisor.replica import Replica
from slotwise_protocol.messages import Holdup

# static/words.js explains each.
Reason = Holdup | Literal["intake", "step", "trial", "restart", "load", "turn", "room"]


def waits_of(
    resident: ResidentModel, manager: ModelManager, at_replicas: list[Counter[Reason]]
) -> Counter[Reason]:
    """How many wait for each reason, on any replica or for one."""
    supervisor = resident.supervisor
    unsent = supervisor.backlog.choices - sum(replica.load for replica in supervisor.replicas)
    waits = Counter({_why_unsent(resident, manager): unsent})
    return sum(at_replicas, +waits)


def running_at(replica: Replica, kind: type[Call] = Call) -> int:
    """The runner counts at the end of a step, so it misses what the present step has begun."""
    stats = replica.stats
    if stats.running and stats.waiting:
        # Some that have begun may be paused.
        return stats.running
    begun = sum(call.begun and isinstance(call, kind) for call in replica.sent.values())
    return max(stats.running, begun)


def waits_at(replica: Replica) -> Counter[Reason]:
    """All in a runner's queue count under what holds up the first of them."""
    stats, intake, unbegun = replica.stats, 0, 0
    for call in replica.sent.values():
        if not call.acknowledged:
            intake += call.choices
        elif not call.gained_tokens:
            # One choice computes the prompt for all.
            unbegun += call.choices - 1 if call.begun else call.choices
    # Only the runner knows of those that it has paused.
    queued = min(max(unbegun, stats.waiting - intake), replica.load - intake - running_at(replica))
    return +Counter[Reason]({"intake": intake, stats.waiting_for or "step": queued})


def longest_wait_s(resident: ResidentModel) -> float:
    """The longest that a sequence has gone without a token, since it came or since its last."""
    now = time.monotonic()
    return now - min((c.waiting_since for c in resident.supervisor.backlog.calls), default=now)


def _why_unsent(resident: ResidentModel, manager: ModelManager) -> Reason:
    supervisor = resident.supervisor
    if supervisor.info:
        return "trial" if supervisor.state == "ready" else "restart"
    if supervisor.replicas:
        return "load"
    earlier = manager.residents[: manager.residents.index(resident)]
    if any(other.supervisor.state == "loading" for other in earlier):
        return "turn"
    return "room" if any(other.leaving for other in earlier) else "load"

"""Why a model's sequences wait."""

import time
from collections import Counter
from itertools import islice, takewhile
from typing import Literal

from slotwise.supervisor.fleet import Fleet, Resident
from slotwise.supervisor.replica import Replica
from slotwise_protocol.messages import Holdup

# static/words.js explains each.
Reason = Holdup | Literal["intake", "step", "trial", "restart", "load", "turn", "room"]

# So that a poll does not walk a queue of thousands.
_MAX_FRESH = 256


def waits_of(
    resident: Resident, fleet: Fleet, at_replicas: list[Counter[Reason]]
) -> Counter[Reason]:
    """How many wait for each reason, on any replica or for one."""
    supervisor = resident.supervisor
    unsent = supervisor.backlog.choices - sum(replica.load for replica in supervisor.replicas)
    waits = Counter({_why_unsent(resident, fleet): unsent})
    return sum(at_replicas, +waits)


def waits_at(replica: Replica) -> Counter[Reason]:
    """All in a runner's queue count under what holds up the first of them."""
    stats, sent = replica.stats, replica.sent.values()
    # Intake goes in order, so those that it still has are the newest.
    intake = sum(call.weight for call in takewhile(lambda c: not c.acknowledged, reversed(sent)))
    # The runner's count is as old as its last step, so it misses those that have just come.
    fresh = islice(reversed(sent), _MAX_FRESH)
    unbegun = sum(call.weight for call in fresh if call.acknowledged and not call.begun)
    queued = min(max(unbegun, stats.waiting - intake), replica.load - intake - stats.running)
    return +Counter[Reason]({"intake": intake, stats.waiting_for or "step": queued})


def longest_wait_s(resident: Resident) -> float | None:
    """The age of the oldest request that no runner has begun."""
    oldest = next((call for call in resident.supervisor.backlog.calls if not call.begun), None)
    return time.monotonic() - oldest.submitted_at if oldest else None


def _why_unsent(resident: Resident, fleet: Fleet) -> Reason:
    supervisor = resident.supervisor
    if supervisor.info:
        return "trial" if supervisor.state == "ready" else "restart"
    if supervisor.replicas:
        return "load"
    earlier = fleet.residents[: fleet.residents.index(resident)]
    if any(other.supervisor.state == "loading" for other in earlier):
        return "turn"
    return "room" if any(other.leaving for other in earlier) else "load"

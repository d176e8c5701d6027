"""The rules that find a request that kills its runner, so that it fails alone.

A crash is a strike against each suspect: a call that the runner had begun and that got little
further. Calls with two strikes go on trial, which bisects them: half of them at a time get a runner
that takes no other calls. One is guilty if it crashes a runner that has never had another. To be
the last one left is not enough: a runner launches a step before it has read the one before, so a
call that has ended or was cancelled may be in the batch that crashes.
"""

from collections.abc import Collection

from slotwise.supervisor.call import Call

# One crash can be chance.
STRIKES_BEFORE_TRIAL = 2
# A runner that is killed, frozen or out of memory is seldom a request's doing.
EXTERNAL_TRIALS = 5
# For each choice. A replay's prefill gives one token even to a request whose decode is fatal.
CLEARING_TOKENS = 16


def is_cleared(call: Call, external: bool = False) -> bool:
    return call.gained_tokens >= (1 if external else CLEARING_TOKENS * call.choices)


def suspects(sent: Collection[Call], external: bool) -> list[Call]:
    """Of the calls that a dead runner held, in the order sent."""
    begun = [call for call in sent if call.begun and not is_cleared(call, external)]
    if not (unanswered := [call for call in sent if not call.acknowledged]):
        return begun
    # Intake was most likely busy with the oldest or the most urgent. A trial clears an innocent.
    oldest, urgent = unanswered[0], min(unanswered, key=lambda call: call.priority)
    return begun + ([oldest] if oldest is urgent else [oldest, urgent])


def is_guilty(call: Call, external: bool) -> bool:
    return call.trials >= (EXTERNAL_TRIALS if external else 1)


def awaits_trial(call: Call) -> bool:
    return call.strikes >= STRIKES_BEFORE_TRIAL


def needs_unused_runner(call: Call) -> bool:
    """It has crashed a runner that held no other call, so only that proof is missing."""
    return call.trials > 0


def next_trial(unsent: Collection[Call]) -> list[Call]:
    """Half of the calls with the most strikes."""
    most = max((call.strikes for call in unsent), default=0)
    worst = [call for call in unsent if call.strikes == most and awaits_trial(call)]
    return worst[: (len(worst) + 1) // 2]

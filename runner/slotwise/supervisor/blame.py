"""Finds the request that kills the runner, so that it fails alone.

A suspect is a call that the runner had begun and that got no further in that runner's life.
So a stream that advances between crashes is never blamed, however many it lives through.
"""

from collections.abc import Collection

from slotwise.supervisor.call import Call

# One crash can be chance.
STRIKES_BEFORE_TRIAL = 2
# A runner that was killed or frozen may have used up memory, but it is seldom a request's doing.
TRIALS_FROM_OUTSIDE = 5


def strike(sent: Collection[Call]) -> None:
    """Notes a crash against the suspects among the calls that the runner held, in its order."""
    suspects = [call for call in sent if call.begun and not call.advanced]
    # Intake takes one call at a time, so only the oldest unanswered one can have been in it.
    suspects += [call for call in sent if not call.acknowledged][:1]
    for call in suspects:
        call.strikes += 1


def guilty(sent: Collection[Call], from_outside: bool) -> Call | None:
    """The call that was on trial with the runner to itself."""
    if len(sent) != 1 or (alone := next(iter(sent))).strikes <= STRIKES_BEFORE_TRIAL:
        return None
    alone.trials += 1
    return alone if alone.trials >= (TRIALS_FROM_OUTSIDE if from_outside else 1) else None


def next_trial(unsent: Collection[Call]) -> list[Call]:
    """Half of the worst suspects. All others wait until each of these advances or ends."""
    most = max((call.strikes for call in unsent), default=0)
    worst = [call for call in unsent if call.strikes == most >= STRIKES_BEFORE_TRIAL]
    return worst[: (len(worst) + 1) // 2]

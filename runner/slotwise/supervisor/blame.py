"""Finds the request that kills the runner, so that it fails alone.

A suspect is a call that the runner had begun and that got little further in that runner's life.
So a stream that advances between crashes is never blamed, however many it lives through.
"""

from collections.abc import Collection

from slotwise.supervisor.call import Call

# One crash can be chance.
STRIKES_BEFORE_TRIAL = 2
# A runner that was killed or frozen may have used up memory, but it is seldom a request's doing.
TRIALS_FROM_OUTSIDE = 5
# For each choice. A replay's prefill gives one token even to a request whose decode is fatal.
CLEARING_TOKENS = 16


def is_cleared(call: Call) -> bool:
    return call.gained_tokens >= CLEARING_TOKENS * call.weight


def strike(sent: Collection[Call], from_outside: bool) -> list[Call]:
    """Notes a crash against the calls that the runner held, in its order. Returns the suspects."""
    suspects = []
    for call in sent:
        if is_cleared(call) or (from_outside and call.gained_tokens):
            call.strikes = call.trials = 0
        elif call.begun:
            suspects.append(call)
    # Intake answers mostly in order. If the oldest unanswered call is innocent, a trial clears it.
    suspects += [call for call in sent if not call.acknowledged][:1]
    for call in suspects:
        call.strikes += 1
    return suspects


def convicts(suspect: Call, from_outside: bool) -> bool:
    """Judges a suspect that had the runner to itself."""
    suspect.trials += suspect.strikes > STRIKES_BEFORE_TRIAL
    return suspect.trials >= (TRIALS_FROM_OUTSIDE if from_outside else 1)


def awaits_trial(call: Call) -> bool:
    return call.strikes >= STRIKES_BEFORE_TRIAL


def next_trial(unsent: Collection[Call]) -> list[Call]:
    """Half of the worst suspects. Their runner takes no others until each is cleared or ends."""
    most = max((call.strikes for call in unsent), default=0)
    worst = [call for call in unsent if call.strikes == most and awaits_trial(call)]
    return worst[: (len(worst) + 1) // 2]

"""Deaths, stalls, cancels and slow readers at random. SLOTWISE_SIM_EXAMPLES sets how many seeds."""

import logging
import os
from collections import Counter

import pytest
from msgspec.structs import replace

from slotwise.supervisor import blame, replica_set
from slotwise.supervisor.call import TextCall
from slotwise.supervisor.replica_set import ReplicaSet
from slotwise.supervisor.unread import UnreadDeltas
from tests.supervisor.simulation import SupervisorSimulation

SEEDS = int(os.environ.get("SLOTWISE_SIM_EXAMPLES", "500"))


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch, caplog):
    monkeypatch.setattr(replica_set, "MAX_UNREAD_BYTES", 2000)
    caplog.set_level(logging.ERROR, replica_set.__name__)


def simulate(seeds):
    seen = Counter()
    for seed in range(seeds):
        try:
            seen += SupervisorSimulation(seed).run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return seen


def test_every_call_ends_once_with_its_whole_answer_or_a_just_error():
    endings = {"answered", "cancelled", "runner_died", "slow_reader", "unavailable", "queue_full"}
    assert set(simulate(SEEDS)) == endings | {"resumed", "work stolen", "merged"}


def changing_replays(change):
    command = TextCall.command
    return TextCall, "command", lambda self, wire_id: change(command(self, wire_id))


def forget_the_seed():
    return changing_replays(lambda sent: replace(sent, options=replace(sent.options, seed=None)))


def replay_the_last_token():
    return changing_replays(lambda sent: replace(sent, resume=[ids[:-1] for ids in sent.resume]))


def forgetting_calls_that(leave):
    method = getattr(ReplicaSet, leave)

    def forgetful(self, *arguments):
        before = {replica: len(replica.sent) for replica in self.replicas}
        method(self, *arguments)
        for replica, count in before.items():
            replica.sent_count -= count - len(replica.sent)

    return ReplicaSet, leave, forgetful


def forget_cancelled_calls_at_once():
    return forgetting_calls_that("_withdraw")


def forget_finished_calls_at_once():
    return forgetting_calls_that("_on_reply")


def merge_thinking_into_text():
    add = UnreadDeltas.add_token
    return UnreadDeltas, "add_token", lambda self, *row, thinking=False: add(self, *row)


def wake_a_reader_only_once():
    return TextCall, "read", lambda self: self.unread.take()


def hide_a_smaller_window():
    narrow = TextCall.narrow

    def silent(self, window):
        error, self._narrowed = narrow(self, window), None
        return error

    return TextCall, "narrow", silent


def resume_without_dispatch():
    return ReplicaSet, "resume", lambda self, call: setattr(call, "paused", False)


def never_suspect_intake():
    suspects = blame.suspects
    return blame, "suspects", lambda *args: [call for call in suspects(*args) if call.begun]


def try_all_suspects_together():
    return blame, "next_trial", lambda unsent: list(filter(blame.awaits_trial, unsent))


def load_all_replicas_at_once():
    return ReplicaSet, "may_start", lambda self, replica: True


@pytest.mark.parametrize(
    ("plant", "finding"),
    [
        (forget_the_seed, "not the undisturbed one"),
        (replay_the_last_token, "not the undisturbed one"),
        (forget_cancelled_calls_at_once, "blamed for another's crash"),
        (forget_finished_calls_at_once, "blamed for another's crash"),
        (merge_thinking_into_text, "a bad merge"),
        (wake_a_reader_only_once, "sleeps on its tokens"),
        (hide_a_smaller_window, "not the undisturbed one"),
        (resume_without_dispatch, "stranded"),
        (never_suspect_intake, "never ends"),
        (try_all_suspects_together, "never ends"),
        (load_all_replicas_at_once, "windows differ"),
    ],
)
def test_the_simulation_catches_a_planted_bug(monkeypatch, plant, finding):
    monkeypatch.setattr(*plant())
    with pytest.raises(AssertionError, match=finding):
        simulate(1000)

"""The core, fed one event at a time."""

import pytest
from msgspec.structs import replace

from slotwise.settings import RunnerSettings, Setback
from slotwise.supervisor.call import Call, ScoreCount, TextCall
from slotwise.supervisor.replica_set import ReplicaSet
from slotwise_protocol.errors import ErrorCode, RunnerExit, SlotwiseError
from slotwise_protocol.messages import Accepted, Delta, Embed, Ready, Submit, Tokenize
from slotwise_protocol.request import Options, Text

MIB = 1 << 20
READY = Ready("any", 256, None, None, None, 100, 100, 1, 0, 0, 0, pool=100, slots=2)
DEATH = SlotwiseError(ErrorCode.RUNNER_DIED, "the runner died")


@pytest.fixture
def core():
    core = ReplicaSet(8192)
    core.receive(core.add_replica("one", several=False), READY, 0.0)
    core.take_actions()
    return core


def accepted(core, streamed=False, **options):
    call = TextCall(Submit(0, Text("abcd"), Options(**options)), 0.0, streamed, False, ScoreCount())
    core.submit(call)
    (sent,) = core.take_actions()
    core.receive(sent.replica, Accepted(sent.command.id, [1, 2, 3, 4], 0, window=100, keep=0), 0.0)
    return call


def test_a_queue_holds_128_mib_of_prompts(core):
    def submit(size_bytes):
        call = Call(Tokenize(0, Text("a")), 0.0)
        call.size_bytes = size_bytes
        core.submit(call)

    submit(128 * MIB - 1)
    submit(1)
    with pytest.raises(SlotwiseError, match="queue is full"):
        submit(1)


def test_a_full_queue_keeps_an_eighth_more_for_the_more_urgent():
    core = ReplicaSet(16)

    def fill(question):
        before = core.backlog.choices
        with pytest.raises(SlotwiseError, match="queue is full"):
            for _ in range(99):
                core.submit(Call(question, 0.0))
        return core.backlog.choices - before

    assert fill(Embed(0, Text("a"), priority=1)) == 16
    assert fill(Embed(0, Text("a"), priority=2)) == 0
    assert fill(Submit(0, Text("a"))) == 2
    assert fill(Submit(0, Text("a"), Options(priority=-1))) == 0
    core.stop(DEATH, 0.0)
    assert (core.backlog.choices, core.backlog.size_bytes) == (0, 0)


def test_a_crash_in_intake_is_held_against_the_oldest_and_the_most_urgent(core):
    calls = [Call(Embed(0, Text("a"), priority=level), 0.0) for level in (1, 1, 0, 0)]
    for call in calls:
        core.submit(call)
    core.exited(core.replicas[0], DEATH, 0.0)
    assert [call.strikes for call in calls] == [1, 0, 1, 0]


def test_a_reader_may_be_2_mib_behind(core):
    call = accepted(core, streamed=True)
    core.receive(core.replicas[0], Delta(0, 0, "a" * (2 * MIB - 1024), [1]), 0.0)
    assert call.error is None
    core.receive(core.replicas[0], Delta(0, 0, "a" * 1024, [1]), 0.0)
    assert call.error.code == ErrorCode.SLOW_READER


@pytest.mark.parametrize(("max_tokens", "whole"), [(4, True), (5, False), (None, False)])
def test_an_answer_is_never_cut_by_a_window_that_it_did_not_begin_with(core, max_tokens, whole):
    call, (replica,) = accepted(core, max_tokens=max_tokens, shift=True), core.replicas
    core.exited(replica, DEATH, 0.0)
    core.receive(replica, replace(READY, window=8), 0.0)
    (replay,) = (action.command for action in core.take_actions())
    assert (replay.options.window, replay.options.shift) == (8, False)
    for reason in (None, None, None, "length"):
        core.receive(replica, Delta(replay.id, 0, "x", [5], reason), 0.0)
    assert (call.error is None) == whole
    if not whole:
        assert call.error.code == ErrorCode.UNAVAILABLE
        assert "8 tokens is under the 100" in call.error.message


@pytest.mark.parametrize(
    ("code", "short_of", "changes"),
    [
        (ErrorCode.LOAD_FAILED, "gpu", {"setbacks": (Setback(on_gpu=True, loading=False),)}),
        (ErrorCode.LOAD_FAILED, "host", {"setbacks": (Setback(on_gpu=False, loading=False),)}),
        (ErrorCode.LOAD_FAILED, None, {}),
        (ErrorCode.KERNEL_FAULT, None, {"kernels": "ggml"}),
    ],
)
def test_the_next_runners_settings_follow_an_errors_data_and_not_its_words(
    core, code, short_of, changes
):
    call, (replica,) = accepted(core), core.replicas
    error = SlotwiseError(code, "out of memory: CUDA", exit=RunnerExit(short_of=short_of))
    assert core.exited(replica, SlotwiseError.of(error.problem), 0.0) == 0
    expected = RunnerSettings(live_window=100, max_queue=9216, **changes)
    assert core.settings_for(replica, RunnerSettings()) == expected
    assert call.ended_at is None

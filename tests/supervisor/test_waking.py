"""When a reader is woken, and what it then finds."""

import asyncio
from pathlib import Path

import pytest

from slotwise.settings import Settings
from slotwise.supervisor import supervisor as shell
from slotwise_protocol.messages import Accepted, Advanced, CallDelta, Delta, Finished, Ready
from slotwise_protocol.request import Options, Text

READY = Ready("any", 256, None, None, None, 100, 100, 1, 0, 0, 0, pool=100, slots=2)


class HandRunner:
    """The test says what it sends."""

    pid = None

    def __init__(self):
        self.supervisor = shell.Supervisor(Path("any"), Settings())

    def launch(self, settings, receive):
        self.receive = receive
        return self

    def send(self, command):
        pass

    async def run(self):
        self.receive(READY)
        await asyncio.Future()

    def submit(self, streamed=True, **options):
        stream = self.supervisor.submit(Text("hi"), Options(**options), streamed)
        self.receive(Accepted(0, [1], 0, 100, 0))
        return stream

    def say(self, text, choice=0):
        self.receive(Advanced([0], [choice], [ord(text)], [text]))


@pytest.fixture
async def runner():
    runner = HandRunner()
    life = runner.supervisor.run_replica("one", runner.launch, lambda: None, several=False)
    task = asyncio.create_task(life)
    await asyncio.sleep(0)
    yield runner
    task.cancel()


async def waiting(stream):
    task = asyncio.ensure_future(anext(stream))
    await asyncio.sleep(0)
    return task


async def test_a_reader_that_keeps_up_gets_each_token(runner):
    stream = runner.submit()
    for letter in "abc":
        read = await waiting(stream)
        runner.say(letter)
        assert (await read).text == letter


async def test_between_rounds_only_a_first_token_or_an_end_wakes_a_reader(runner, monkeypatch):
    monkeypatch.setattr(shell, "_WAKES_PER_S", 1e-3)
    stream = runner.submit()
    for letter in "ab":
        read = await waiting(stream)
        runner.say(letter)
        assert (await read).text == letter
    read = await waiting(stream)
    for letter in "cd":
        runner.say(letter)
        assert not (await asyncio.wait([read], timeout=0.01))[0]
    runner.receive(Delta(0, 0, "e", [101], "stop"))
    runner.receive(Finished(0))
    assert [(await read).text, *[delta.text async for delta in stream]] == ["cd", "e"]


async def test_unread_words_are_merged_by_choice_and_never_past_anything_else(runner):
    stream, call = runner.submit(n=2), CallDelta(0, "id", "f")
    for token in (1, 2):
        runner.receive(Delta(0, 0, "", [token], reasoning="hm"))
        runner.say("x", choice=1)
    runner.say("a")
    runner.say("b")
    runner.receive(Delta(0, 0, "", [3], calls=[call]))
    runner.say("c")
    assert list(iter(stream.read, None)) == [
        Delta(0, 0, "", [1, 2], reasoning="hmhm"),
        Delta(0, 1, "xx", [120, 120]),
        Delta(0, 0, "ab", [97, 98]),
        Delta(0, 0, "", [3], calls=[call]),
        Delta(0, 0, "c", [99]),
    ]
    assert stream.unread.size_bytes == 0


async def test_a_caller_who_wants_the_whole_answer_is_woken_once(runner, monkeypatch):
    stream, woken = runner.submit(streamed=False), []
    monkeypatch.setattr(runner.supervisor, "_wake_in_turn", woken.append)
    monkeypatch.setattr(runner.supervisor, "_wake", woken.append)
    for letter in "abc":
        runner.say(letter)
    runner.receive(Delta(0, 0, "d", [100], "stop"))
    runner.receive(Finished(0))
    assert (woken, stream.output().text) == ([stream], "abcd")

"""No large input and no grammar holds up a small request. The slow ones are held at a gate."""

import threading
from queue import SimpleQueue

import pytest
from msgspec import msgpack

from slotwise.engine import constraints as rules
from slotwise.engine.engine import Engine
from slotwise.engine.grammar import GrammarCompiler
from slotwise.engine.intake import Intake
from slotwise.llama.backend import load
from slotwise.llama.tokenizer import LlamaTokenizer
from slotwise.settings import Settings
from slotwise_protocol.errors import ErrorCode
from slotwise_protocol.messages import Accepted, Cancel, Embed, Failed, Stats, Submit
from slotwise_protocol.request import Chat, Message, Options, Regex, Text

HUGE = "word " * 1_600_000
WAIT_S = 60


@pytest.fixture(scope="module")
def backend(tiny_model):
    """It is never closed, as the lanes' threads outlive the tests."""
    return load(tiny_model(), Settings(ctx=200, kv_tokens=256, max_queue=100))


class Bench:
    def __init__(self, backend):
        self._replies = SimpleQueue()
        self.engine = Engine(backend, self._replies.put)
        self.intake = Intake(backend, self.engine, self._replies.put)

    def ask(self, *questions):
        for question in questions:
            self.intake.ask(question, len(msgpack.encode(question)))

    def reply(self):
        (reply,) = self._replies.get(timeout=WAIT_S)
        return reply


@pytest.fixture
def bench(backend):
    return Bench(backend)


def hold(monkeypatch, owner, name, when):
    """Calls for which `when` is true wait for the event that is returned."""
    gate, real = threading.Event(), getattr(owner, name)

    def held(self, text, *args, **kwargs):
        if when(text):
            assert gate.wait(WAIT_S)
            text = text[:1000]
        return real(self, text, *args, **kwargs)

    monkeypatch.setattr(owner, name, held)
    return gate


def matching(number, pattern):
    return Submit(number, Text("a"), Options(constraint=Regex(pattern)))


def test_each_question_passes_those_that_cost_more(bench, monkeypatch):
    tokenizing = hold(monkeypatch, LlamaTokenizer, "encode", lambda text: len(text) > 2**20)
    compiling = hold(monkeypatch, GrammarCompiler, "compile", lambda source: "slow" in source)
    cut = Options(truncate=True)
    bench.ask(Submit(1, Chat([Message("user", HUGE)]), cut), Embed(2, Text(HUGE), truncate=True))
    bench.ask(Submit(3, Text("a" * 100_000), cut), matching(4, "a"), matching(5, "slow"))
    bench.ask(Submit(6, Text("a")), Embed(7, Text("a")))
    replies = [bench.reply() for _ in range(4)]
    assert {(type(each), each.id) for each in replies} == {(Accepted, n) for n in (3, 4, 6, 7)}
    assert len(bench.intake) == 3 and bench.intake.heartbeat().call_s > 0
    bench.intake.cancel(Cancel(1))
    assert bench.reply().problem.code == ErrorCode.CANCELLED
    for gate, number in (compiling, 5), (tokenizing, 2):
        gate.set()
        assert bench.reply().id == number


def test_an_urgent_question_passes_those_that_wait_in_its_lane(bench, monkeypatch):
    gate = hold(monkeypatch, LlamaTokenizer, "encode", lambda text: text == "held")
    bench.ask(Embed(1, Text("held"), priority=-5))
    bench.ask(*(Embed(number, Text("a"), priority=1000) for number in (2, 3)))
    bench.ask(Submit(4, Text("a")), Embed(5, Text("a"), priority=-1))
    gate.set()
    assert [bench.reply().id for _ in range(5)] == [1, 5, 4, 2, 3]


def test_text_that_cannot_be_embedded_is_refused_before_it_is_tokenized(bench):
    bench.ask(Embed(1, Text(HUGE)))
    reply = bench.reply()
    assert isinstance(reply, Failed) and reply.problem.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED
    assert "the input has at least" in reply.problem.message


def test_new_grammars_wait_while_the_queue_holds_too_many(bench, monkeypatch):
    monkeypatch.setattr(rules, "MAX_HELD_SOURCE_BYTES", 1)
    refusals, make_room = SimpleQueue(), rules.ConstraintCompiler.make_room
    spy = lambda self: make_room(self) or refusals.put(None)  # noqa: E731
    monkeypatch.setattr(rules.ConstraintCompiler, "make_room", spy)
    bench.engine.stats = Stats(waiting=1)
    bench.ask(matching(1, "a"), matching(2, "b"))
    refusals.get(timeout=WAIT_S)
    bench.ask(Submit(3, Text("a")))
    assert [bench.reply().id for _ in range(2)] == [1, 3]
    # The first request ends.
    bench.engine.inbox.get()
    assert bench.reply().id == 2

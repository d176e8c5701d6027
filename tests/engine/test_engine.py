"""The engine stepped by hand, so that "within a step" is counted and not timed."""

from contextlib import closing

import pytest

from slotwise.engine.embeddings import Embeddings
from slotwise.engine.engine import Engine
from slotwise.engine.generator import Generator
from slotwise.engine.outbox import Outbox
from slotwise.engine.request_state import Generation
from slotwise.llama.embedder import Embedder
from slotwise.llama.loading import load
from slotwise.llama.model import Model
from slotwise.llama.tokenizer import Tokenizer
from slotwise.settings import Settings
from slotwise_protocol.errors import ErrorCode
from slotwise_protocol.messages import Accepted, Cancel, Delta, Failed, Finished, Started, Submit
from slotwise_protocol.request import Options, Tokens


class Bench:
    def __init__(self, model, loaded):
        self.events = []
        self.context = loaded.context
        self.tokenizer = Tokenizer(model.pointer)
        outbox = Outbox(self.events.extend)
        generator = Generator(loaded.context, loaded.limits, self.tokenizer, outbox)
        self.engine = Engine(generator, Embeddings(Embedder(model, 1, None), outbox, 50), outbox)

    def submit(self, number, length, resume=(), **options):
        prompt = [number] * length
        options = Options(**{"ignore_eos": True} | options)
        submit = Submit(number, Tokens(prompt), options, list(resume))
        accepted = Accepted(number, prompt, seed=0, window=2048, keep=0)
        self.engine.inbox.put(Generation(submit, accepted, self.tokenizer))

    def step(self, *kinds):
        self.events.clear()
        self.engine.step()
        return [event for event in self.events if isinstance(event, kinds)]


@pytest.fixture
def bench(tiny_model):
    settings = Settings(kv_tokens=2048, slots=2, threads=1, max_queue=50)
    with closing(Model(tiny_model(), settings)) as model:
        loaded = load(model, settings)
        with closing(loaded.context):
            yield Bench(model, loaded)


@pytest.mark.parametrize("reached", [0, 1, 1503], ids=["queued", "in prefill", "in decode"])
def test_a_cancel_ends_the_work_before_the_next_decode(bench, reached):
    bench.submit(1, 1500)
    while (computed_tokens := bench.engine.stats.computed_tokens) < reached:
        bench.step()
    assert computed_tokens < reached + 1000
    bench.engine.inbox.put(Cancel(1))
    (failed,) = bench.step(Failed, Delta)
    assert failed.problem.code == ErrorCode.CANCELLED
    assert bench.engine.stats.computed_tokens == computed_tokens
    assert bench.engine.stats.running_cells == 0


def test_an_urgent_request_runs_in_the_next_step(bench):
    for number in range(40):
        bench.submit(number, 10)
    for _ in range(5):
        bench.step()
    bench.submit(99, 10, priority=-1)
    assert 99 in [event.id for event in bench.step(Delta)]


def test_a_full_queue_refuses_with_a_retry_hint(bench):
    for number in range(51):
        bench.submit(number, 10)
    (failed,) = bench.step(Failed)
    assert (failed.id, failed.problem.code) == (50, ErrorCode.QUEUE_FULL)
    assert failed.problem.retry_after_s == 1


def test_a_replay_of_a_finished_answer_only_finishes(bench):
    bench.submit(1, 10, resume=[[5, 6]], max_tokens=2)
    assert bench.step(Started, Delta, Finished) == [Finished(1)]


def test_broken_logits_fail_their_request_alone(bench, monkeypatch):
    execute = bench.context.execute

    def first_row_broken(*plan):
        logits = execute(*plan)
        logits[0] = float("nan")
        return logits

    bench.submit(1, 10)
    bench.submit(2, 10)
    monkeypatch.setattr(bench.context, "execute", first_row_broken)
    delta, failed = bench.step(Failed, Delta)
    assert (delta.id, failed.id, failed.problem.code) == (2, 1, ErrorCode.DECODE_FAILED)

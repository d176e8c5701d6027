"""Templates, the tokenizer and grammars, away from the step thread.

Questions are sorted into lanes by what they may cost, so that a small one never waits for a large
one or for a grammar. Each lane has a thread, and takes its questions one at a time and in order.
"""

import threading
import time
from collections import OrderedDict
from concurrent.futures import as_completed
from typing import NoReturn

from slotwise.engine import embeddings
from slotwise.engine.constraints import Rulebook
from slotwise.engine.engine import Engine, Work
from slotwise.engine.outbox import CANCELLED, Send
from slotwise.engine.prompts import Prompts
from slotwise.engine.request_state import Generation
from slotwise.engine.stopwatch import Stopwatch
from slotwise.engine.threads import deep_thread
from slotwise.llama.embedder import Embedder
from slotwise.llama.tokenizer import Tokenizer
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.messages import (
    Cancel,
    Detokenized,
    Embed,
    Failed,
    Question,
    Reply,
    Submit,
    Tokenize,
    Tokenized,
)
from slotwise_protocol.request import Chat

MAX_WAITING_BYTES = 512 << 20
# Text of these sizes takes about 30 ms and 1 s to tokenize.
SMALL_BYTES, LARGE_BYTES = 32 << 10, 1 << 20
_SPARE_BYTES = 32 << 20
_ROOM_POLL_S = 0.05


class _Lane:
    def __init__(self, lock: threading.Lock) -> None:
        # The question being answered stays here, so that a cancel always finds its request.
        self.waiting: OrderedDict[int, tuple[Question, int]] = OrderedDict()
        self.changed = threading.Condition(lock)
        self.stopwatch = Stopwatch()


class Intake:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompts: Prompts,
        embedder: Embedder,
        engine: Engine,
        send: Send,
        max_waiting: int,
    ) -> None:
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._rulebook = Rulebook(tokenizer, prompts.format)
        self._embedder = embedder
        self._engine = engine
        self._send = send
        self._max_waiting = max_waiting
        self._waiting_bytes = 0
        self._lock = threading.Lock()
        self._lanes = {name: _Lane(self._lock) for name in ("small", "grammar", "large", "huge")}
        self._threads = [deep_thread(self._serve, lane) for lane in self._lanes.values()]

    def __len__(self) -> int:
        return sum(len(lane.waiting) for lane in self._lanes.values())

    @property
    def stopwatch(self) -> Stopwatch:
        """That of the oldest call in progress."""
        stopwatches = (lane.stopwatch for lane in self._lanes.values())
        return max(stopwatches, key=lambda each: each.elapsed_s)

    def ask(self, question: Question, size_bytes: int) -> None:
        lane = self._lanes[_lane_for(question, size_bytes)]
        with self._lock:
            # What large questions take up must not shut out a small one.
            most_bytes = MAX_WAITING_BYTES + _SPARE_BYTES * (size_bytes <= SMALL_BYTES)
            if len(self) >= self._max_waiting or self._waiting_bytes + size_bytes > most_bytes:
                self._send([Failed(question.id, SlotwiseError.queue_full().problem)])
                return
            lane.waiting[question.id] = question, size_bytes
            self._waiting_bytes += size_bytes
            lane.changed.notify()

    def cancel(self, cancel: Cancel) -> None:
        with self._lock:
            if any(self._remove(lane, cancel.id) for lane in self._lanes.values()):
                self._send([Failed(cancel.id, CANCELLED)])
            else:
                self._engine.inbox.put(cancel)

    def run_forever(self) -> NoReturn:
        """Raises whatever ends a lane."""
        next(as_completed(self._threads)).result()

    def _serve(self, lane: _Lane) -> NoReturn:
        while True:
            with self._lock:
                lane.changed.wait_for(lambda: lane.waiting)
                question, _ = next(iter(lane.waiting.values()))
            # Each request in the queue holds its grammars. Past their bound, new ones wait here.
            queued = self._engine.stats.waiting
            if queued and _has_grammar(question) and not self._rulebook.make_room():
                time.sleep(_ROOM_POLL_S)
            else:
                self._take(lane, question)

    def _take(self, lane: _Lane, question: Question) -> None:
        try:
            with lane.stopwatch:
                reply, work = self._answer(question)
        except SlotwiseError as error:
            reply, work = Failed(question.id, error.problem), None
        with self._lock:
            if self._remove(lane, question.id):
                self._reply(reply)
                if work is not None:
                    self._engine.inbox.put(work)

    def _answer(self, question: Question) -> tuple[Reply, Work | None]:
        if isinstance(question, Embed):
            return embeddings.accept(question, self._tokenizer, self._embedder)
        if isinstance(question, Submit):
            if self._engine.generator is None:
                cause = "this is an embedding model, which makes no text"
                raise SlotwiseError.refusal("model", cause)
            accepted = self._prompts.accept(question)
            rules = self._rulebook.rules(question.options.constraint, accepted.reading)
            return accepted, Generation(question, accepted, self._tokenizer, rules)
        if isinstance(question, Tokenize):
            ids = self._prompts.tokenize(question.prompt, question.add_special)
            return Tokenized(question.id, ids), None
        return Detokenized(question.id, self._tokenizer.decode(question.ids)), None

    def _reply(self, reply: Reply) -> None:
        try:
            self._send([reply])
        except SlotwiseError as too_large:
            self._send([Failed(reply.id, too_large.problem)])

    def _remove(self, lane: _Lane, request_id: int) -> bool:
        if entry := lane.waiting.pop(request_id, None):
            self._waiting_bytes -= entry[1]
        return entry is not None


def _lane_for(question: Question, size_bytes: int) -> str:
    if size_bytes > SMALL_BYTES:
        return "large" if size_bytes <= LARGE_BYTES else "huge"
    return "grammar" if _has_grammar(question) else "small"


def _has_grammar(question: Question) -> bool:
    if not isinstance(question, Submit):
        return False
    offer = question.prompt if isinstance(question.prompt, Chat) else question.reading
    return question.options.constraint is not None or bool(offer and offer.tools)

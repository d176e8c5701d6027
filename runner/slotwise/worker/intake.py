"""The intake thread: templates, the tokenizer and grammars, one question at a time and in order."""

import threading
from collections import OrderedDict
from typing import NoReturn

from slotwise.llama.embedder import Embedder
from slotwise.llama.tokenizer import Tokenizer
from slotwise.worker import embeddings
from slotwise.worker.engine import Engine, Work
from slotwise.worker.generation import Generation
from slotwise.worker.outbox import CANCELLED, Send
from slotwise.worker.prompts import Prompts
from slotwise.worker.rules import Rulebook
from slotwise.worker.stopwatch import Stopwatch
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

# Some of libllama's splitters recurse once for each character.
STACK_BYTES = 512 << 20
MAX_WAITING_BYTES = 512 << 20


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
        self.stopwatch = Stopwatch()
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._rulebook = Rulebook(tokenizer, prompts.format)
        self._embedder = embedder
        self._engine = engine
        self._send = send
        self._max_waiting = max_waiting
        # The question being answered stays here, so that a cancel always finds its request.
        self._waiting: OrderedDict[int, tuple[Question, int]] = OrderedDict()
        self._waiting_bytes = 0
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._waiting)

    def ask(self, question: Question, size_bytes: int) -> None:
        with self._changed:
            if (
                len(self._waiting) >= self._max_waiting
                or self._waiting_bytes + size_bytes > MAX_WAITING_BYTES
            ):
                self._send([Failed(question.id, SlotwiseError.queue_full().problem)])
                return
            self._waiting[question.id] = question, size_bytes
            self._waiting_bytes += size_bytes
            self._changed.notify()

    def cancel(self, cancel: Cancel) -> None:
        with self._changed:
            if self._remove(cancel.id):
                self._send([Failed(cancel.id, CANCELLED)])
            else:
                self._engine.inbox.put(cancel)

    def run_forever(self) -> NoReturn:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                question, _ = next(iter(self._waiting.values()))
            try:
                with self.stopwatch:
                    reply, work = self._answer(question)
            except SlotwiseError as error:
                reply, work = Failed(question.id, error.problem), None
            with self._changed:
                if self._remove(question.id):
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

    def _remove(self, request_id: int) -> bool:
        if entry := self._waiting.pop(request_id, None):
            self._waiting_bytes -= entry[1]
        return entry is not None

"""The step thread. It waits for work and for libllama, and for nothing else."""

from queue import SimpleQueue
from typing import NoReturn

from msgspec.structs import replace

from slotwise.engine.embeddings import Embeddings, Input
from slotwise.engine.generator import Generator
from slotwise.engine.outbox import Outbox
from slotwise.engine.request_state import Generation
from slotwise.engine.stopwatch import Stopwatch
from slotwise_protocol.messages import Cancel, Stats

Work = Generation | Input


class Engine:
    def __init__(self, generator: Generator | None, embeddings: Embeddings, outbox: Outbox) -> None:
        """An embedding model has no generator."""
        self.inbox: SimpleQueue[Work | Cancel] = SimpleQueue()
        self.stats = Stats()
        self.stopwatch = Stopwatch()
        self.generator = generator
        self._embeddings = embeddings
        self._lanes = [lane for lane in (generator, embeddings) if lane is not None]
        self._outbox = outbox

    def run_forever(self) -> NoReturn:
        while True:
            if not any(self._lanes):
                self._obey(self.inbox.get())
            with self.stopwatch:
                self.step()

    def step(self) -> None:
        for _ in range(self.inbox.qsize()):
            self._obey(self.inbox.get())
        for lane in self._lanes:
            if lane:
                lane.step()
        stats = Stats() if self.generator is None else self.generator.stats()
        self.stats = replace(stats, waiting=stats.waiting + len(self._embeddings))
        if not any(self._lanes):
            # Whoever hears that the last request ended must not see it as running.
            self._outbox.insert(0, self.stats)
        self._outbox.flush()

    def _obey(self, command: Work | Cancel) -> None:
        if isinstance(command, Cancel):
            for lane in self._lanes:
                lane.cancel(command.id)
        elif isinstance(command, Input):
            self._embeddings.add(command)
        else:
            assert self.generator is not None
            self.generator.add(command)

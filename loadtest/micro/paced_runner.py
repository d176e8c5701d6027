"""A runner with no model: at each tick of a clock, it gives every running request a token.

`python -m loadtest.micro.paced_runner STEP_MS COMMAND...` is `slotwise COMMAND...` on such runners.
"""

import os
import select
import sys
import time
from itertools import islice

from slotwise_protocol import framing
from slotwise_protocol import messages as wire

SLOTS = 1024
PROMPT_TOKENS = 128
_READY = wire.Ready(
    "none", 2000, None, None, "any", 8192, 512, 1, 0, 0, 0, pool=1 << 20, slots=SLOTS
)
_PROMPT = list(range(1000, 1000 + PROMPT_TOKENS))
_TOKEN, _TEXT = 1000, " word"
_HEARTBEAT_S = 0.5


class PacedRunner:
    def __init__(self) -> None:
        self._reader = framing.FrameReader()
        # The tokens that each request is still owed, in order of arrival.
        self._owed: dict[int, int] = {}
        self._started: set[int] = set()

    def run(self, step_s: float) -> None:
        _send([wire.Hello(wire.VERSION), _READY])
        step_at = beat_at = time.monotonic()
        while True:
            if select.select([0], [], [], max(0.0, step_at - time.monotonic()))[0]:
                if not (data := os.read(0, 1 << 20)):
                    return
                for body in self._reader.feed(data):
                    self._obey(framing.decode_command(body))
            if (now := time.monotonic()) >= step_at:
                step_at = max(step_at + step_s, now)
                self._step()
            if now >= beat_at:
                beat_at = now + _HEARTBEAT_S
                _send([wire.Stats(running=len(self._started))])

    def _obey(self, command: wire.Command | wire.Failed) -> None:
        if isinstance(command, wire.Submit):
            self._owed[command.id] = command.options.max_tokens or 1
            _send([wire.Accepted(command.id, _PROMPT, 0, _READY.window, 0)])

    def _step(self) -> None:
        running = list(islice(self._owed, SLOTS))
        _send([wire.Started(id, 0) for id in running if id not in self._started])
        self._started.update(running)
        going = [id for id in running if self._owed[id] > 1]
        count, endings = len(going), list[wire.Event]()
        for id in running:
            self._owed[id] -= 1
            if not self._owed[id]:
                endings += wire.Delta(id, 0, _TEXT, [_TOKEN], "length"), wire.Finished(id)
                del self._owed[id]
                self._started.remove(id)
        if running:
            _send([wire.Advanced(going, [0] * count, [_TOKEN] * count, [_TEXT] * count), *endings])


def _send(events: list[wire.Event]) -> None:
    if events:
        sys.stdout.buffer.write(framing.encode(events))
        sys.stdout.buffer.flush()


def _main(step_ms: str, command: str, *_: str) -> None:
    if command == "runner":
        PacedRunner().run(float(step_ms) / 1000)
        return
    from slotwise.cli.main import main
    from slotwise.supervisor import process

    process.RUNNER_COMMAND = [sys.executable, __file__, sys.argv.pop(1), "runner"]
    main()


if __name__ == "__main__":
    _main(*sys.argv[1:])

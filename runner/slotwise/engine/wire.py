"""The runner's end of the wire."""

import os
import select
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from typing import NoReturn

import anyio

from slotwise_protocol import framing
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import Event, Fatal

MAX_UNSENT_BYTES = 256 << 20
_LAST_WORDS_S = 1.0


class Wire:
    def __init__(self) -> None:
        """Takes over stdin and stdout. Whatever native code prints then goes to stderr."""
        self._input, self._output = os.dup(0), os.dup(1)
        os.dup2(2, 1)
        os.set_blocking(self._input, False)
        os.set_blocking(self._output, False)
        self._unsent = bytearray()
        self._lock = threading.RLock()
        self._backed_up = threading.Event()

    async def frames(self) -> AsyncIterator[bytes]:
        parser = framing.FrameReader()
        while True:
            try:
                data = os.read(self._input, 1 << 20)
            except BlockingIOError:
                await anyio.wait_readable(self._input)
                continue
            if not data:
                parser.close()
                return
            for body in parser.feed(data):
                yield body
            await anyio.lowlevel.checkpoint()

    def send(self, events: Sequence[Event]) -> None:
        """Never blocks, on any thread.

        It writes at once where it can, so what was said before a native crash is heard.
        """
        frame = framing.encode(events)
        with self._lock:
            self._unsent += frame
            self._write()
            if len(self._unsent) > MAX_UNSENT_BYTES:
                self.die(SlotwiseError(ErrorCode.PROTOCOL_ERROR, "the supervisor does not read"))

    async def flush_forever(self) -> NoReturn:
        while True:
            await anyio.to_thread.run_sync(self._backed_up.wait, abandon_on_cancel=True)
            await anyio.wait_writable(self._output)
            with self._lock:
                self._write()

    def die(self, error: SlotwiseError) -> NoReturn:
        """Ends the process from any thread, even with another one stuck in native code."""
        print(f"slotwise runner: {error}", file=sys.stderr, flush=True)
        with self._lock:
            self._unsent += framing.encode([Fatal(error.problem)])
            while self._unsent and select.select([], [self._output], [], _LAST_WORDS_S)[1]:
                self._write()
            os._exit(1)

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._output, self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            os._exit(0)
        if self._unsent:
            self._backed_up.set()
        else:
            self._backed_up.clear()

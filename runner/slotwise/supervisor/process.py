"""One life of a runner process: start it, relay the wire, notice a stall, reap it."""

import math
import signal
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import anyio
import msgspec
from anyio.abc import Process

from slotwise.models.shards import shard_paths
from slotwise.placement import host
from slotwise.placement.nvidia import seeing_only
from slotwise.placement.shortage import out_of_memory, tells_of_shortage
from slotwise.settings import Settings
from slotwise_protocol import framing
from slotwise_protocol.errors import KERNEL_FAULT_STATUS, ErrorCode, RunnerExit, SlotwiseError
from slotwise_protocol.messages import VERSION, Command, Event, Fatal, Hello, Ready, Stats

# -P keeps a user's own `random.py` or `slotwise/` in the working directory out of the runner.
RUNNER_COMMAND = [sys.executable, "-P", "-m", "slotwise.engine"]
MIN_STALL_S = 30.0
LOAD_S = 300.0
LOAD_BYTES_PER_S = 10e6
# Python must start before the first heartbeat can come, whatever the stall timeout.
_START_S = 10.0
_TICK_S = 0.25
_STDERR_BYTES = 2000
_WRITE_BYTES = 64 << 10
_RECENT_BEATS = 4
_EXTERNAL_SIGNALS = signal.SIGKILL, signal.SIGTERM, signal.SIGINT


class MemoryWatch:
    """Tells a runner's death for want of memory from any other.

    Only recent signs count. A runner may outlive a failed allocation, and the kernel's count of
    kills takes in other processes, so an old sign would turn a `kill -9` into a smaller plan.
    """

    def __init__(self) -> None:
        self._kills = deque([host.oom_kills()], maxlen=_RECENT_BEATS)
        self._complaint: str | None = None
        self._beats_since = 0

    def beat(self) -> None:
        """The runner has been heard from since the last look."""
        self._kills.append(host.oom_kills())
        self._beats_since += 1
        if self._beats_since > _RECENT_BEATS:
            self._complaint = None

    def read(self, stderr: bytes) -> None:
        lines = stderr.decode(errors="replace").splitlines()
        if complaint := next(filter(tells_of_shortage, lines), None):
            # The first names the device, and the later ones only pass it on.
            self._complaint, self._beats_since = self._complaint or complaint.strip(), 0

    def cause(self, status: int) -> str | None:
        """What ran out, given the exit status of a runner that left no message."""
        if status == -signal.SIGKILL and host.oom_kills() > self._kills[0]:
            return "the kernel killed the runner"
        return None if -status in _EXTERNAL_SIGNALS else self._complaint


class RunnerProcess:
    def __init__(
        self,
        path: Path,
        settings: Settings,
        receive: Callable[[Event], None],
        cards: Sequence[str] = (),
    ) -> None:
        """If `cards` are given, the runner sees no other GPU."""
        self.pid: int | None = None
        self._path = path
        self._settings = settings
        self._receive = receive
        self._cards = cards
        self._ready: Ready | None = None
        self._cause: SlotwiseError | None = None
        self._stderr = b""
        self._memory = MemoryWatch()
        self._silent_s = self._call_s = 0.0
        # The supervisor's queue limits bound this.
        self._to_send, self._unsent = anyio.create_memory_object_stream[bytes](math.inf)
        self.send(Hello(VERSION))

    def send(self, command: Command) -> None:
        self.send_frames(framing.encode(command))

    def send_frames(self, frames: bytes) -> None:
        with suppress(anyio.ClosedResourceError):
            self._to_send.send_nowait(frames)

    async def run(self) -> SlotwiseError:
        """Returns why the process ended. However this call ends, the process is gone."""
        with self._to_send, self._unsent:
            try:
                size_bytes = sum(shard.stat().st_size for shard in shard_paths(self._path))
                load_s = self._settings.load_timeout_s or LOAD_S + size_bytes / LOAD_BYTES_PER_S
                # In a session of its own, the terminal's Ctrl-C reaches the supervisor alone.
                process = await anyio.open_process(
                    [*RUNNER_COMMAND, self._path, msgspec.json.encode(self._settings)],
                    start_new_session=True,
                    env=seeing_only(self._cards),
                )
            except OSError as error:
                return SlotwiseError(ErrorCode.LOAD_FAILED, f"cannot start a runner: {error}")
            self.pid = process.pid
            try:
                await self._communicate(process, load_s)
            finally:
                _kill(process)
                with anyio.CancelScope(shield=True):
                    await process.aclose()
        return self._cause or self._death(process)

    async def _communicate(self, process: Process, load_s: float) -> None:
        async with anyio.create_task_group() as helpers:
            helpers.start_soon(self._write, process)
            helpers.start_soon(self._watch, process, load_s)
            async with anyio.create_task_group() as readers:
                readers.start_soon(self._read_stderr, process)
                readers.start_soon(self._read_events, process)
            await process.wait()
            helpers.cancel_scope.cancel()

    async def _write(self, process: Process) -> None:
        assert process.stdin
        # uvloop raises RuntimeError for a write to a pipe that has closed.
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError, RuntimeError):
            async for frame in self._unsent:
                # A request's inputs come together, and each write would wake the runner.
                frames, size_bytes = [frame], len(frame)
                with suppress(anyio.WouldBlock, anyio.EndOfStream):
                    while size_bytes < _WRITE_BYTES:
                        frames.append(self._unsent.receive_nowait())
                        size_bytes += len(frames[-1])
                await process.stdin.send(b"".join(frames))

    async def _read_events(self, process: Process) -> None:
        assert process.stdout
        reader = framing.FrameReader()
        try:
            async for data in process.stdout:
                self._silent_s = 0.0
                for body in reader.feed(data):
                    for event in framing.decode_events(body):
                        self._note(event)
                        self._receive(event)
        except SlotwiseError as error:
            self._cause = error
            _kill(process)

    def _note(self, event: Event) -> None:
        if isinstance(event, Stats):
            self._call_s = event.call_s
        elif isinstance(event, Ready):
            self._ready = event
        elif isinstance(event, Fatal):
            self._cause = SlotwiseError.of(event.problem)

    async def _read_stderr(self, process: Process) -> None:
        assert process.stderr
        async for data in process.stderr:
            self._memory.read(self._stderr.rpartition(b"\n")[2] + data)
            self._stderr = (self._stderr + data)[-_STDERR_BYTES:]

    async def _watch(self, process: Process, load_s: float) -> None:
        """Counts its own ticks, so time that this process spent asleep is held against no one."""
        age_s = 0.0
        while not (stall := self._stall(age_s, load_s)):
            await anyio.sleep(_TICK_S)
            if not self._silent_s:
                self._memory.beat()
            age_s += _TICK_S
            self._silent_s += _TICK_S
        self._cause = stall
        _kill(process)

    def _stall(self, age_s: float, load_s: float) -> SlotwiseError | None:
        chosen_s = self._settings.stall_timeout_s
        # The longest sound silence is one heartbeat, so allow a few.
        if self._silent_s > max(chosen_s or MIN_STALL_S, 1.5 if self._ready else _START_S):
            return _died("stalled", f"it was silent for {self._silent_s:.0f} s", external=True)
        if not self._ready:
            late = age_s > load_s
            return _died("stalled", f"it did not load within {load_s:.0f} s") if late else None
        if self._call_s > (chosen_s or max(MIN_STALL_S, 3 * self._ready.slowest_step_s)):
            return _died(
                "stalled", f"one call took over {self._call_s:.0f} s (see --stall-timeout)"
            )
        return None

    def _death(self, process: Process) -> SlotwiseError:
        status = process.returncode or 0
        if status == KERNEL_FAULT_STATUS:
            return SlotwiseError(ErrorCode.KERNEL_FAULT, "the runner died in slotwise's kernels")
        if cause := self._memory.cause(status):
            return out_of_memory(cause)
        how = f"exit status {status}" if status >= 0 else f"{signal.strsignal(-status)}"
        if status == -signal.SIGKILL:
            how += ", perhaps for want of memory"
        elif status == -signal.SIGILL:
            how += "; llama-cpp-python may have been compiled for another CPU, so rebuild it here"
        last_words = self._stderr.decode(errors="replace").strip().splitlines()[-1:]
        return _died(f"died ({how})", *last_words, external=-status in _EXTERNAL_SIGNALS)


def _died(summary: str, *details: str, external: bool = False) -> SlotwiseError:
    message = ": ".join([f"the runner {summary}", *details])
    return SlotwiseError(ErrorCode.RUNNER_DIED, message, exit=RunnerExit(summary, external))


def _kill(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()

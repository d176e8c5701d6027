"""Tells a runner's death for want of memory from any other.

Only recent signs count. A runner may outlive a failed allocation, and the kernel's count of kills
takes in other processes, so an old sign would turn an operator's kill -9 into a smaller plan.
"""

import signal
from collections import deque

from slotwise.placement import host
from slotwise.placement.shortage import tells_of_shortage

_RECENT_BEATS = 4


class MemoryWatch:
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
        return (
            None if -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT) else self._complaint
        )

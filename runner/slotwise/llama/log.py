"""libllama's log, which is the only place where it gives causes and buffer sizes."""

import ctypes
import re
from collections import deque

import llama_cpp

GPU_BUFFERS = r"(?!CPU|AMX|\w+_Host)\S+"
_ERROR_LEVEL = 4
_KEPT_LINES = 20_000

_lines: deque[tuple[int, str]] = deque(maxlen=_KEPT_LINES)


def _record(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    _lines.append((level, text.decode(errors="replace")))


_callback = llama_cpp.llama_log_callback(_record)
llama_cpp.llama_log_set(_callback, ctypes.c_void_p())


class Log:
    """What libllama has said since the last Log was taken."""

    def __init__(self) -> None:
        self._lines = [_lines.popleft() for _ in range(len(_lines))]

    @property
    def cause(self) -> str:
        """The first error. The later ones only pass it up the stack."""
        errors = (text for level, text in self._lines if level == _ERROR_LEVEL)
        return re.sub(r"^\w+: ", "", next(errors, "libllama gave no cause").strip())

    def find(self, pattern: str) -> list[re.Match[str]]:
        return [match for _, text in self._lines if (match := re.search(pattern, text))]

    def buffer_bytes(self, kind: str, buffers: str = r"\S+") -> int:
        """Both arguments are patterns: of what a buffer holds, and of its type's name."""
        sizes = self.find(rf": +(?:{buffers}) +(?:{kind}) buffer size = +([\d.]+) MiB")
        return sum(int(float(size[1]) * 2**20) for size in sizes)

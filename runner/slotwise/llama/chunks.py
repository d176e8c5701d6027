"""Cuts plain text into chunks that libllama tokenizes in bounded stack, memory and time."""

import re
from collections.abc import Iterator

from slotwise_protocol.errors import SlotwiseError

# std::regex recurses for each character of a match: this many take about 100 MiB of stack.
CHUNK_CHARACTERS = 1 << 18
# Under a second's work. Shorter runs in a chunk add up by their squares.
MAX_SLOW_RUN = 4096

# Where a chunk may end, best first. A cut before a word's space changes no token.
_SEAMS = [re.compile(f"(?s).*{seam}") for seam in (r"\w(?= \w)", r"\S\n(?=\w)", r"\w(?=\W)")]


class Chunker:
    def __init__(self, splitter: str) -> None:
        # These splitters take time quadratic in the length of one kind of run.
        self._slow_runs = None
        if splitter in ("deepseek-llm", "jais-2"):
            self._slow_runs = re.compile(r"\s{64,}")
        elif splitter in ("superbpe", "tekken-num3"):
            numerals = "".join(filter(str.isnumeric, map(chr, range(0x20000))))
            self._slow_runs = re.compile(f"[{numerals}]{{64,}}")

    def split(self, text: str) -> Iterator[str]:
        start = 0
        while start < len(text):
            end = _seam(text, start + CHUNK_CHARACTERS)
            chunk, start = text[start:end], end
            runs = self._slow_runs.findall(chunk) if self._slow_runs else []
            if sum(len(run) ** 2 for run in runs) > MAX_SLOW_RUN**2:
                raise SlotwiseError.refusal(
                    "prompt",
                    "this model's tokenizer is too slow for its long runs of "
                    f"{runs[0][0]!r} and the like: the longest has {max(map(len, runs)):,}",
                )
            yield chunk


def _seam(text: str, end: int) -> int:
    if end >= len(text):
        return end
    matches = (seam.match(text, end - CHUNK_CHARACTERS // 2, end) for seam in _SEAMS)
    return next((match.end() for match in matches if match), end)

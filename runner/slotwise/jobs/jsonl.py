"""Reads rows from JSON Lines."""

import io
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import msgspec

from slotwise.jobs.rows import Row, refusal

MAX_LINE_CHARS = 32 << 20
STDIN = Path("-")

_SHAPE = "JSONL has one JSON object on each line"
_ARRAY = f"a JSON array, but {_SHAPE} (jq -c '.[]' converts an array)"
_columns = msgspec.json.Decoder(dict[str, msgspec.Raw])


class JsonlFile:
    """Each iteration starts again at the first row."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
        self.descriptor = file.fileno()
        # Bad bytes are carried as far as their row, which then fails alone.
        self._text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")

    def __iter__(self) -> Iterator[Row]:
        self._text.seek(0)
        position = 0
        while line := self._text.readline(MAX_LINE_CHARS):
            rest = line
            while len(rest) == MAX_LINE_CHARS and not rest.endswith("\n"):
                rest = self._text.readline(MAX_LINE_CHARS)
            # Files joined with cat keep their byte-order marks.
            if text := line.lstrip("\ufeff").strip():
                position += 1
                if position == 1 and text == "[":
                    raise refusal(f"{self.name} is {_ARRAY}")
                yield _parse(position, text, whole=rest is line)


@contextmanager
def open_jsonl(path: Path) -> Iterator[JsonlFile]:
    with ExitStack() as stack:
        file: IO[bytes] = (
            sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
        )
        if not file.seekable() or file.tell():
            # A job reads its input twice: to check it, then to run it.
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
        yield JsonlFile("standard input" if path == STDIN else str(path), file)


def _parse(position: int, text: str, whole: bool) -> Row:
    source = text.encode(errors="surrogateescape")
    try:
        if whole:
            return Row(position, source, _columns.decode(text.encode()))
        cause = f"the line is over {MAX_LINE_CHARS:,} characters long; {_SHAPE}"
    except (UnicodeError, msgspec.DecodeError, RecursionError) as error:
        if isinstance(error, UnicodeError) or "\0" in text:
            cause = "not UTF-8 text (UTF-16, Latin-1 or binary?); save the file as JSONL in UTF-8"
        elif text.startswith("["):
            cause = _ARRAY
        elif text.startswith("{"):
            cause = f"broken JSON in {_excerpt(text)}: {error}; {_SHAPE}"
        else:
            cause = f"{_excerpt(text)} is not a JSON object (CSV or plain text?); {_SHAPE}"
    return Row(position, source, broken=cause)


def _excerpt(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "...")

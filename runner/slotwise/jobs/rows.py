"""One row of input, whatever kind of file it came from."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b

import msgspec
from msgspec import Raw

from slotwise_protocol.errors import ErrorCode, SlotwiseError

MAX_ROW_CHARS = 32 << 20

decode_columns = msgspec.json.Decoder(dict[str, Raw]).decode


class RowError(Exception):
    """Fails one row. Failures are counted by `cause`."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def refusal(message: str) -> SlotwiseError:
    """Stops the whole job."""
    return SlotwiseError(ErrorCode.INVALID_REQUEST, message)


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "...")


@dataclass(frozen=True)
class Row:
    position: int  # from 1; blank rows, titles and the header do not count
    source: bytes  # a JSON object on one line, unless the row is broken
    broken: str | None = None

    @cached_property
    def columns(self) -> dict[str, Raw]:
        """Left as JSON text, so that every digit reaches the output."""
        return {} if self.broken else decode_columns(self.source)

    @cached_property
    def digest(self) -> bytes:
        return blake2b(self.source, digest_size=16).digest()

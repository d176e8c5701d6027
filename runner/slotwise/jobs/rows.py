"""One row of input, whatever kind of file it came from."""

from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b

from msgspec import Raw

from slotwise_protocol.errors import ErrorCode, SlotwiseError


class RowError(Exception):
    """Fails one row. Failures are counted by `cause`."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def refusal(message: str) -> SlotwiseError:
    """Stops the whole job."""
    return SlotwiseError(ErrorCode.INVALID_REQUEST, message)


@dataclass(frozen=True)
class Row:
    position: int  # from 1; blank lines do not count
    source: bytes
    # Left as JSON text, so that every digit reaches the output.
    columns: dict[str, Raw] = field(default_factory=dict)
    broken: str | None = None

    @cached_property
    def digest(self) -> bytes:
        return blake2b(self.source, digest_size=16).digest()

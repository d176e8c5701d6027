"""How each request ended, and the file that carries this out of the load generator."""

from pathlib import Path
from typing import Literal

import msgspec

from loadtest.workloads import Kind

Verdict = Literal["whole", "refused", "left", "lost"]


class Outcome(msgspec.Struct):
    """A request is lost until it is known to have ended otherwise. Times are time.monotonic's."""

    number: int
    kind: Kind
    opened_at: float
    verdict: Verdict = "lost"
    reason: str = "it was still open when the load generator ended"
    sent_at: float | None = None
    first_token_at: float | None = None
    ended_at: float | None = None
    retry_after_s: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0

    @property
    def first_token_s(self) -> float | None:
        if self.first_token_at is None or self.sent_at is None:
            return None
        return self.first_token_at - self.sent_at


class OutcomeLog:
    """Takes each request as it opens and as it ends, so that a killed generator hides none."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=0)

    def write(self, outcome: Outcome) -> None:
        self._file.write(msgspec.json.encode(outcome) + b"\n")


def read_outcomes(path: Path) -> list[Outcome]:
    # What follows the last line break was cut short.
    lines = path.read_bytes().split(b"\n")[:-1]
    outcomes = (msgspec.json.decode(line, type=Outcome) for line in lines)
    return list({outcome.number: outcome for outcome in outcomes}.values())

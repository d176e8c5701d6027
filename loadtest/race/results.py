"""What is kept of each run, and which runs count."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple, get_args

import msgspec

from loadtest.command import CannotRun
from loadtest.figures import Percentiles

Contender = Literal["slotwise", "slotwise-ggml", "llama-server", "openvino", "ollama"]
CONTENDERS: tuple[Contender, ...] = get_args(Contender)


class Entrant(NamedTuple):
    contender: Contender
    setting: str = ""


class Conditions(msgspec.Struct, frozen=True):
    """Runs can be compared only if all of these are equal."""

    model: str
    size: str
    scale: float
    seed: int
    threads: int
    text_digest: str
    machine: str


class RunFigures(msgspec.Struct, kw_only=True, omit_defaults=True):
    took_s: float = 0.0
    output_tokens: int = 0
    chunks: int = 0
    prefilled_tokens: int | None = None
    first_token_s: Percentiles | None = None
    gap_s: Percentiles | None = None
    peak_bytes: int | None = None
    # The long prompt's time with nothing else running, and beside the stream.
    prompt_alone_s: float | None = None
    prompt_beside_s: float | None = None
    # The stream's longest gap meanwhile.
    stall_s: float | None = None
    copied_share: float | None = None
    # From slotwise's /metrics.
    outside_share: float | None = None
    steps: int | None = None
    computed_tokens: int | None = None
    preemptions: int | None = None
    pool: int | None = None


class RaceRun(RunFigures, kw_only=True):
    # When the command that made it began.
    race: str
    conditions: Conditions
    workload: str
    entrant: Entrant
    asked_tokens: int
    distinct_tokens: int
    prefill_rate: float
    verdict: Literal["whole", "abandoned", "failed"]
    reason: str = ""

    @property
    def speed(self) -> float:
        """For an abandoned run, the speed that it was slower than."""
        tokens = self.asked_tokens if self.verdict == "abandoned" else self.output_tokens
        return tokens / self.took_s

    def summary(self) -> str:
        if self.verdict == "failed":
            return f"disqualified: {self.reason}"
        if self.verdict == "abandoned":
            return f"slower than {self.speed:,.1f}"
        return f"{self.speed:,.1f} tokens a second, in {self.took_s:.1f} s"


@dataclass(frozen=True)
class EntrantRuns:
    """One entrant's runs of one workload."""

    entrant: Entrant
    runs: list[RaceRun]

    @property
    def whole(self) -> list[RaceRun]:
        return [run for run in self.runs if run.verdict == "whole"]

    @property
    def speed(self) -> float:
        return self.median(lambda run: run.speed) or 0.0

    def median(self, figure: Callable[[RaceRun], float | None]) -> float | None:
        known = [value for run in self.whole if (value := figure(run)) is not None]
        return median(known) if known else None


class RaceResults:
    """The runs in a folder's runs.jsonl."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            lines = path.read_bytes() if path.exists() else b""
            self.runs = msgspec.json.Decoder(RaceRun).decode_lines(lines)
        except msgspec.DecodeError as error:
            raise CannotRun(f"cannot read {path}: {error}") from None

    def check(self, conditions: Conditions) -> None:
        for name, value in msgspec.structs.asdict(conditions).items():
            if self.runs and (held := getattr(self.runs[0].conditions, name)) != value:
                raise CannotRun(f"{self._path} has {name} {held}, not {value}. Use another --out")

    def add(self, run: RaceRun) -> None:
        self.runs.append(run)
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(run) + b"\n")

    def ranking(self, workload: str) -> list[EntrantRuns]:
        """An entrant's runs from its latest race replace its earlier ones."""
        kept: dict[Entrant, list[RaceRun]] = {}
        for run in self.runs:
            if run.workload == workload:
                kept[run.entrant] = [r for r in kept.get(run.entrant, []) if r.race == run.race]
                kept[run.entrant].append(run)
        ranking = (EntrantRuns(*item) for item in kept.items())
        return sorted(ranking, key=lambda s: (CONTENDERS.index(s.entrant.contender), -s.speed))

    def best(self, workload: str, contender: Contender) -> EntrantRuns | None:
        """slotwise competes on its defaults alone."""
        for entry in self.ranking(workload):
            eligible = contender != "slotwise" or not entry.entrant.setting
            if entry.entrant.contender == contender and eligible and entry.whole:
                return entry
        return None

    def ratio(
        self, workload: str, entry: EntrantRuns | None, to: Contender = "llama-server"
    ) -> float | None:
        peer = self.best(workload, to)
        return entry.speed / peer.speed if peer and entry and entry.whole else None

    @property
    def prefill_rate(self) -> float:
        return max(run.prefill_rate for run in self.runs)

    def limit(self, workload: str) -> float:
        """Output tokens a second, if every distinct token cost what ggml takes at its best."""
        run = next(run for run in self.runs if run.workload == workload)
        return run.asked_tokens * self.prefill_rate / run.distinct_tokens

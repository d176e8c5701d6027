"""What has been found so far. Each result is printed and written as it comes."""

import sys
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from loadtest.figures import DASH, TIMES, cell, table
from loadtest.race.results import RunFigures

_SPEED_COLUMNS = (
    f"Workload|Server|Tokens/s|{TIMES} the peer|Seconds|In the model|Steps|First token, s|Notes"
)


class Finding(NamedTuple):
    result: Literal["passed", "skipped", "FAILED"]
    text: str
    took_s: float | None = None

    @classmethod
    def of(cls, passed: bool, text: str) -> "Finding":
        return cls("passed" if passed else "FAILED", text)


class Speed(RunFigures, kw_only=True):
    workload: str
    server: Literal["slotwise", "llama-server"]
    # Our kernels, or the peer's flags.
    notes: str = ""

    @property
    def tokens_per_s(self) -> float:
        return self.output_tokens / self.took_s


class GpuReport:
    def __init__(self, folder: Path) -> None:
        self.findings: dict[str, Finding] = {}
        self._speeds: list[Speed] = []
        self._folder = folder

    def add_finding(self, name: str, finding: Finding) -> None:
        self.findings[name] = finding
        print(f"{name}: {finding.result}: {finding.text}", file=sys.stderr)
        self.write()

    def add_speed(self, speed: Speed) -> None:
        self._speeds.append(speed)
        rate = f"{speed.tokens_per_s:,.0f} tokens a second"
        share = "" if speed.outside_share is None else f", {_in_model(speed)} in the model"
        print(f"{speed.workload}: {speed.server}: {rate}{share}: {speed.notes}", file=sys.stderr)
        self.write()

    def write(self) -> str:
        findings = (
            [name, result, cell(took_s, ".0f"), text]
            for name, (result, text, took_s) in self.findings.items()
        )
        text = table("Check|Result|Seconds|Finding", findings) + "\n"
        if self._speeds:
            text += "\n" + table(_SPEED_COLUMNS, map(self._row, self._speeds)) + "\n"
        (self._folder / "report.md").write_text(text, encoding="utf-8")
        (self._folder / "speeds.jsonl").write_bytes(
            msgspec.json.Encoder().encode_lines(self._speeds)
        )
        return text

    def _row(self, speed: Speed) -> list[str]:
        rivals = (s for s in self._speeds if s.workload == speed.workload and s is not speed)
        peer = next(rivals, None) if speed.server == "slotwise" else None
        return [
            speed.workload,
            speed.server,
            f"{speed.tokens_per_s:,.0f}",
            f"{speed.tokens_per_s / peer.tokens_per_s:.2f}" if peer else DASH,
            f"{speed.took_s:.1f}",
            _in_model(speed),
            cell(speed.steps, ","),
            cell(speed.first_token_s.median if speed.first_token_s else None, ".2f"),
            speed.notes,
        ]


def _in_model(speed: Speed) -> str:
    return DASH if speed.outside_share is None else f"{1 - speed.outside_share:.0%}"

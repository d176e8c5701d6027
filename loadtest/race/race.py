"""Runs a schedule, and writes each run down as it ends."""

import hashlib
import platform
import re
import subprocess
import sys
from argparse import Namespace
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import pynvml  # type: ignore[import-untyped]

from loadtest.endpoint import NETWORK_ERRORS
from loadtest.program import CannotRun
from loadtest.race.clients import Overtime
from loadtest.race.contenders import Contenders
from loadtest.race.corpus import Corpus, read_text
from loadtest.race.heat import measure, time_intruder_alone
from loadtest.race.runs import Conditions, Entrant, Journal, Run
from loadtest.race.schedule import Schedule
from loadtest.race.tables import outcome
from loadtest.race.workloads import Workload, build
from loadtest.wholeness import NotWhole, excerpt


class Race:
    def __init__(self, options: Namespace, contenders: Contenders, journal: Journal) -> None:
        self._options, self._contenders, self._journal = options, contenders, journal
        self._began = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._text = read_text(options.text)
        digest = hashlib.sha256(self._text.encode(errors="ignore")).hexdigest()[:12]
        sizes = options.size, options.scale, options.seed, contenders.threads
        self._conditions = Conditions(contenders.model.name, *sizes, digest, _machine())
        journal.check(self._conditions)

    def play(self, schedule: Schedule) -> None:
        options, corpus = self._options, Corpus(self._contenders.model, self._text)
        names = schedule.workloads()
        workloads = [build(n, corpus, options.size, options.scale, options.seed) for n in names]
        rate = self._prefill_rate()
        print(f"ggml prefills at most {rate:,.0f} tokens a second", file=sys.stderr)
        for workload in workloads:
            schedule.play(workload, self._journal, partial(self._run, workload, rate))

    def _run(
        self, workload: Workload, prefill_rate: float, entrant: Entrant, abandon_s: float | None
    ) -> None:
        run = Run(
            race=self._began,
            conditions=self._conditions,
            workload=workload.name,
            entrant=entrant,
            asked_tokens=sum(request.max_tokens for request in workload.sent),
            distinct_tokens=workload.distinct_tokens,
            prefill_rate=prefill_rate,
            verdict="whole",
        )
        name = f"{len(self._journal.runs) + 1:03}-{workload.name}-{entrant.contender}.log"
        log = self._options.out / "logs" / name
        log.parent.mkdir(parents=True, exist_ok=True)
        limit_s = abandon_s or self._options.deadline
        start = partial(self._contenders.start, entrant, workload, log)
        try:
            if workload.intruder:
                # On a server of its own, so that the same prompt meets an empty cache both times.
                with start() as started:
                    run.prompt_alone_s = time_intruder_alone(started, workload, limit_s)
            with start() as started:
                measure(started, workload, limit_s, run)
        except Overtime:
            if abandon_s:
                run.verdict, run.took_s = "abandoned", abandon_s
            else:
                run.verdict, run.reason = "failed", f"no end within {limit_s:g} s"
        except (NotWhole, CannotRun, *NETWORK_ERRORS) as fault:
            run.verdict, run.reason = "failed", str(fault).partition(":\n")[0]
        self._journal.add(run)
        where = f" (see {log})" if run.verdict == "failed" else ""
        print(
            f"{workload.name}: {' '.join(entrant).strip()}: {outcome(run)}{where}", file=sys.stderr
        )

    def _prefill_rate(self) -> float:
        arguments = self._contenders.model, self._contenders.threads, self._options.size
        command = [sys.executable, "-m", "loadtest.race.prefill", *map(str, arguments)]
        if (done := subprocess.run(command, capture_output=True)).returncode:
            raise CannotRun(f"cannot measure prefill: {excerpt(done.stderr[-200:])}")
        return float(done.stdout)


def _machine() -> str:
    parts = [platform.processor() or platform.machine()]
    with suppress(OSError):
        parts = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[:1] or parts
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        parts += map(pynvml.nvmlDeviceGetName, gpus)
    return ", ".join(parts)

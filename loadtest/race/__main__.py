"""python -m loadtest.race MODEL --out FOLDER, with a flag for each peer"""

import hashlib
import platform
import re
import sys
import tempfile
from argparse import Namespace
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import pynvml  # type: ignore[import-untyped]
from gevent import get_hub, monkey  # type: ignore[import-untyped]

from loadtest.answers import NotWhole
from loadtest.command import NETWORK_ERRORS, CannotRun, exit_status, output_of, positive, program
from loadtest.prompts import Corpus, read_text
from loadtest.race.contenders import parser_for, prepare, slots_of, start
from loadtest.race.measure import TimeLimitReached, measure, time_long_prompt_alone
from loadtest.race.plots import draw
from loadtest.race.results import CONTENDERS, Conditions, Entrant, RaceResults, RaceRun
from loadtest.race.schedule import CHOICES, play
from loadtest.race.tables import report
from loadtest.race.workloads import MAIN, SHAPES, SWEEP, Workload, build


def main() -> int:
    options = _parse()
    results = RaceResults(options.out / "runs.jsonl")
    first = len(results.runs)
    try:
        if not options.report_only:
            _race(options, results)
    except KeyboardInterrupt:
        if results.runs:
            _write_report(results, options.out)
        raise
    if not results.runs:
        raise CannotRun(f"there are no runs in {options.out}")
    _write_report(results, options.out)
    return int(any(run.verdict == "failed" for run in results.runs[first:]))


def _write_report(results: RaceResults, folder: Path) -> None:
    (folder / "report.md").write_text(text := report(results), encoding="utf-8")
    draw(results, folder)
    print(text, end="")


def _race(options: Namespace, results: RaceResults) -> None:
    began = datetime.now(UTC).isoformat(timespec="milliseconds")
    for setting in options.llama_setting:
        slots_of(setting.replace("CLIENTS", "1"))
    prepare(options)
    text, sizes = read_text(options.text), (options.size, options.scale, options.seed)
    digest = hashlib.sha256(text.encode(errors="ignore")).hexdigest()[:12]
    conditions = Conditions(options.model.name, *sizes, options.threads, digest, _machine())
    results.check(conditions)
    corpus = Corpus(options.model, text)
    # An experiment brings along the workload that it is compared with.
    names = [*dict.fromkeys(options.workloads), *["no-copy"] * ("copy" in options.workloads)]
    workloads = [build(name, corpus, *sizes) for name in names]
    prefill = "loadtest.race.prefill", options.model, options.threads, options.size
    rate = float(output_of("measuring prefill", [sys.executable, "-m", *prefill]))
    print(f"ggml prefills at most {rate:,.0f} tokens a second", file=sys.stderr)

    def run_once(workload: Workload, entrant: Entrant, abandon_s: float | None) -> None:
        run = RaceRun(
            race=began,
            conditions=conditions,
            workload=workload.name,
            entrant=entrant,
            asked_tokens=sum(request.max_tokens for request in workload.sent),
            distinct_tokens=workload.distinct_tokens,
            prefill_rate=rate,
            verdict="whole",
        )
        log = logs / f"{len(results.runs) + 1:03}-{workload.name}-{entrant.contender}.log"
        new_server = partial(start, options, entrant, workload, Path(scratch), log)
        limit_s = abandon_s or options.deadline
        try:
            if workload.long_prompt:
                # On a server of its own, so that the same prompt meets an empty cache both times.
                with new_server() as (_, client):
                    run.prompt_alone_s = time_long_prompt_alone(client, workload, limit_s)
            with new_server() as (server, client):
                measure(server, client, workload, limit_s, run)
        except TimeLimitReached:
            if abandon_s:
                run.verdict, run.took_s = "abandoned", abandon_s
            else:
                run.verdict, run.reason = "failed", f"no end within {limit_s:g} s"
        except (NotWhole, CannotRun, *NETWORK_ERRORS) as fault:
            run.verdict, run.reason = "failed", str(fault).partition(":\n")[0]
        results.add(run)
        where = f" (see {log})" if run.verdict == "failed" else ""
        who = " ".join(entrant).strip()
        print(f"{workload.name}: {who}: {run.summary()}{where}", file=sys.stderr)

    (logs := options.out / "logs").mkdir(parents=True, exist_ok=True)
    # From here on, a client that waits for its socket lets the others run.
    monkey.patch_socket(dns=False)
    # Or gevent would print a traceback for Ctrl-C.
    get_hub().NOT_ERROR += (KeyboardInterrupt,)
    with tempfile.TemporaryDirectory(prefix="race-") as scratch:
        for workload in workloads:
            play(options, workload, results, partial(run_once, workload))


def _machine() -> str:
    parts = [platform.processor() or platform.machine()]
    with suppress(OSError):
        parts = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[:1] or parts
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        parts += map(pynvml.nvmlDeviceGetName, gpus)
    return ", ".join(parts)


def _parse() -> Namespace:
    parser = parser_for(
        "loadtest.race", "Race slotwise against its peers on loopback, and write tables and plots."
    )
    add, count, real = parser.add_argument, positive(int), positive(float)
    add("--out", type=Path, required=True, metavar="FOLDER", help="runs are added to those there")
    add("--llama-server", type=program, metavar="PATH")
    add("--openvino", type=program, metavar="PATH", help="a Python that has openvino-genai")
    add("--ollama", type=program, metavar="PATH")
    add("--size", choices=SHAPES, default="cpu")
    add("--workloads", nargs="+", choices=CHOICES, default=[], metavar="NAME", help="%(choices)s")
    add("--sweep", action="store_true", help="all of sweep-1 to sweep-256")
    add("--contenders", nargs="+", choices=CONTENDERS, help="by default, slotwise and given peers")
    add("--repeats", type=count, metavar="N", help="runs of each contender (3; with --sweep, 1)")
    add("--ollama-repeats", type=count, default=1, metavar="N", help="runs of Ollama (1)")
    scout = "scout this, such as '-np CLIENTS -ub 256', in place of the usual; repeatable"
    add("--llama-setting", action="append", default=[], metavar="FLAGS", help=scout)
    add("--text", nargs="+", type=Path, default=[], metavar="FILE", help="plain text or .jsonl")
    add("--seed", type=int, default=0)
    add("--deadline", type=real, default=1800.0, metavar="SECONDS", help="for one run (1800)")
    add("--report-only", action="store_true", help="rebuild the report, and run nothing")
    options = parser.parse_args()
    options.workloads = [*options.workloads, *(SWEEP if options.sweep else ())] or MAIN
    options.repeats = options.repeats or (1 if options.sweep else 3)
    peers = ("llama-server", "openvino", "ollama")
    given = [name for name in peers if getattr(options, name.replace("-", "_"))]
    options.contenders = options.contenders or ["slotwise", *given]
    for name in set(peers).intersection(options.contenders).difference(given):
        parser.error(f"--contenders {name} needs --{name} PATH")
    return options


if __name__ == "__main__":
    sys.exit(exit_status("race", main))

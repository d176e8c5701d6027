"""python -m loadtest.race MODEL --out FOLDER, with a flag for each peer"""

import shutil
import sys
import tempfile
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from loadtest.program import CannotRun, interrupt_on_signals
from loadtest.race.contenders import Contenders, ignore_settings_in_environment, slots_of
from loadtest.race.plots import draw
from loadtest.race.race import Race
from loadtest.race.runs import CONTENDERS, LLAMA_SERVER, OLLAMA, OPENVINO, SLOTWISE, Journal
from loadtest.race.schedule import CHOICES, Schedule
from loadtest.race.tables import report
from loadtest.race.workloads import MAIN, SHAPES, SWEEP
from loadtest.workloads import positive
from slotwise.models.resolve import resolve
from slotwise.placement.host import usable_cores
from slotwise_protocol.errors import SlotwiseError


def main() -> int:
    options = _parse()
    interrupt_on_signals()
    try:
        journal = Journal(options.out / "runs.jsonl")
        first, status = len(journal.runs), 0
        try:
            if not options.report_only:
                _race(options, journal)
        except KeyboardInterrupt:
            print("race: interrupted", file=sys.stderr)
            status = 130
        if journal.runs:
            (options.out / "report.md").write_text(text := report(journal), encoding="utf-8")
            draw(journal, options.out)
            print(text, end="")
        elif not status:
            raise CannotRun(f"there are no runs in {options.out}")
    except (CannotRun, SlotwiseError, OSError) as error:
        print(f"race: {error}", file=sys.stderr)
        return 2
    return status or int(any(run.verdict == "failed" for run in journal.runs[first:]))


def _race(options: Namespace, journal: Journal) -> None:
    for setting in options.llama_setting:
        slots_of(setting.replace("CLIENTS", "1"))
    model = resolve(options.model).absolute()
    ignore_settings_in_environment()
    repeats = options.repeats, options.ollama_repeats
    chosen = options.workloads, options.contenders
    schedule = Schedule(*chosen, options.size, *repeats, options.llama_setting)
    with tempfile.TemporaryDirectory(prefix="race-") as scratch:
        programs = options.llama_server, options.openvino, options.ollama
        contenders = Contenders(model, options.threads, *programs, Path(scratch))
        Race(options, contenders, journal).play(schedule)


def _program(text: str) -> Path:
    if not (found := shutil.which(text)):
        raise ArgumentTypeError(f"{text} is not a program")
    return Path(found).absolute()


def _parse() -> Namespace:
    parser = ArgumentParser(
        prog="python -m loadtest.race",
        description="Race slotwise against its peers on loopback, and write tables and plots.",
        allow_abbrev=False,
    )
    add, count, real = parser.add_argument, positive(int), positive(float)
    add("model", metavar="MODEL")
    add("--out", type=Path, required=True, metavar="FOLDER", help="runs are added to those there")
    add("--llama-server", type=_program, metavar="PATH")
    add("--openvino", type=_program, metavar="PATH", help="a Python that has openvino-genai")
    add("--ollama", type=_program, metavar="PATH")
    add("--size", choices=SHAPES, default="cpu")
    add("--workloads", nargs="+", choices=CHOICES, default=[], metavar="NAME", help="%(choices)s")
    add("--sweep", action="store_true", help="all of sweep-1 to sweep-256")
    add(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        help="by default, slotwise and the given peers",
    )
    add("--repeats", type=count, metavar="N", help="runs of each contender (3; with --sweep, 1)")
    add("--ollama-repeats", type=count, default=1, metavar="N", help="runs of Ollama (1)")
    scout = "scout this, such as '-np CLIENTS -ub 256', in place of the usual; repeatable"
    add("--llama-setting", action="append", default=[], metavar="FLAGS", help=scout)
    add("--text", nargs="+", type=Path, default=[], metavar="FILE", help="plain text or .jsonl")
    add("--threads", type=count, default=usable_cores(), metavar="N", help="for all (%(default)s)")
    add("--scale", type=real, default=1.0, metavar="X", help="multiplies all counts, to rehearse")
    add("--seed", type=int, default=0)
    add("--deadline", type=real, default=1800.0, metavar="SECONDS", help="for one run (1800)")
    add("--report-only", action="store_true", help="rebuild the report, and run nothing")
    options = parser.parse_args()
    options.workloads = [*options.workloads, *(SWEEP if options.sweep else ())] or MAIN
    options.repeats = options.repeats or (1 if options.sweep else 3)
    peers = {LLAMA_SERVER: options.llama_server, OPENVINO: options.openvino, OLLAMA: options.ollama}
    given = [name for name, program in peers.items() if program]
    options.contenders = options.contenders or [SLOTWISE, *given]
    for name in set(peers).intersection(options.contenders).difference(given):
        parser.error(f"--contenders {name} needs --{name} PATH")
    return options


if __name__ == "__main__":
    sys.exit(main())

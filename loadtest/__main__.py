"""python -m loadtest MODEL (--burst N | --soak SECONDS) [options] [flags of slotwise serve]"""

import os
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from loadtest import workloads
from loadtest.client import DEADLINE_S
from loadtest.endpoint import NETWORK_ERRORS
from loadtest.program import CannotRun, interrupt_on_signals
from loadtest.run import run
from loadtest.workloads import positive


def main() -> int:
    options, serve_flags = _parse()
    interrupt_on_signals()
    try:
        with tempfile.TemporaryDirectory(prefix="loadtest-") as scratch:
            folder = options.logs or Path(scratch)
            folder.mkdir(parents=True, exist_ok=True)
            report = run(options, serve_flags, folder)
        print(report.text())
        if options.json:
            options.json.write_text(report.json() + "\n")
    except KeyboardInterrupt:
        print("loadtest: interrupted", file=sys.stderr)
        return 130
    except (CannotRun, *NETWORK_ERRORS) as error:
        print(f"loadtest: {error}", file=sys.stderr)
        return 2
    return int(any(report.failures()))


def _parse() -> tuple[Namespace, list[str]]:
    parser = ArgumentParser(
        prog="python -m loadtest",
        description="Serve MODEL on loopback, load it, check every answer and stop.",
        epilog="Other flags go to `slotwise serve`; put them after MODEL.",
        allow_abbrev=False,
    )
    add, count, real = parser.add_argument, positive(int), positive(float)
    add("model", metavar="MODEL")
    shape = parser.add_mutually_exclusive_group(required=True).add_argument
    shape("--burst", type=count, metavar="N", help="open N requests at once")
    shape("--soak", type=count, metavar="SECONDS", help="keep users asking for this long")
    size = parser.add_mutually_exclusive_group().add_argument
    size("--pool-multiple", type=real, metavar="X", help="a soak wants X times the pool (4)")
    size("--users", type=count, metavar="N", help="or it has this many users")
    add("--requests", type=count, metavar="N", help="end a soak early, after N requests")
    add("--deadline", type=real, default=DEADLINE_S, metavar="SECONDS", help="until a loss (600)")
    add("--chaos", type=real, metavar="SECONDS", help="kill the runner this often")
    add("--freeze-every", type=int, default=4, metavar="N", help="a freeze for N kills (4), or 0")
    add("--rest", type=real, default=2.0, metavar="SECONDS", help="until the last sample (2)")
    workloads.add_options(parser)
    add("--api-key", default=os.environ.get("SLOTWISE_API_KEY"), help="for server and users")
    add("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    add("--logs", type=Path, metavar="FOLDER", help="keep the logs and each request's outcome")
    options, serve_flags = parser.parse_known_args()
    if options.burst and (options.pool_multiple or options.users or options.requests):
        parser.error("--pool-multiple, --users and --requests are for --soak")
    if options.freeze_every < 0:
        parser.error("--freeze-every cannot be negative")
    options.pool_multiple = options.pool_multiple or 4
    return options, serve_flags


if __name__ == "__main__":
    sys.exit(main())

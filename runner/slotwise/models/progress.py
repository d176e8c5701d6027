"""How slow work reports on itself."""

import sys
from collections.abc import Callable

# What is being done, bytes done, bytes in all (0 when unknown). Raising from it stops the work.
Progress = Callable[[str, int, int], None]


def no_progress(what: str, done_bytes: int, total_bytes: int) -> None:
    pass


def progress_lines() -> Progress:
    """A plain line on standard error for each tenth, which suits a notebook and a log."""
    shown: set[str] = set()

    def show(what: str, done_bytes: int, total_bytes: int) -> None:
        if total_bytes:
            what += f": {done_bytes * 10 // total_bytes * 10}% of {total_bytes / 1e6:,.0f} MB"
        if what not in shown:
            shown.add(what)
            print(what, file=sys.stderr, flush=True)

    return show

"""Standard output, and exit statuses. A wrong command line gives 2."""

import io
import sys
from collections.abc import Iterable, Sequence

STOPPED = 1
ROWS_FAILED = 3
INTERRUPTED = 130
TERMINATED = 143


def escape_output() -> None:
    """A model may say what the locale cannot."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        # A name is neither markup nor an emoji's code, and may not steer the terminal.
        table.add_row(*(Text(cell if cell.isprintable() else ascii(cell)) for cell in row))
    # Names are there to be copied, so none is cut to fit.
    Console(width=sys.maxsize).print(table)

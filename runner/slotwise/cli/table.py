"""Tables on standard output."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        # A name is neither markup nor an emoji's code, and may not steer the terminal.
        table.add_row(*(Text(cell if cell.isprintable() else ascii(cell)) for cell in row))
    # Names are there to be copied, so none is cut to fit.
    Console(width=sys.maxsize).print(table)

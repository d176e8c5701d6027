"""`slotwise select`, `embed` and `dedupe`: the steps between two batch jobs."""

from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli.flags import flag
from slotwise.cli.job import Input


def select(
    source: Input,
    query: Annotated[
        str, typer.Argument(metavar="QUERY", help="One SELECT in DuckDB's SQL, FROM input.")
    ],
    output: Annotated[
        Path, flag("--output -o", "FILE", "The file to write: JSONL, CSV, TSV, xlsx or Parquet.")
    ],
    overwrite: Annotated[
        bool, flag("--overwrite", None, "Replace a file that select did not write.")
    ] = False,
) -> None:
    """Filter, explode or reshape the rows of a file with SQL. Needs no model."""
    from slotwise.jobs.select import select
    from slotwise.jobs.source import as_source

    select(as_source(source), query, output, overwrite)

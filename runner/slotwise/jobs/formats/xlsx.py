"""Reads the one sheet of a workbook that holds the job's columns."""

import re
import warnings
from collections.abc import Collection, Iterator
from datetime import date, datetime, time
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import openpyxl

from slotwise.jobs.formats.table import SAMPLE_RECORDS, TableRecord, table_rows
from slotwise.jobs.rows import Row, job_error


def read_xlsx(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that it skips
    with path.open("rb") as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            # openpyxl gives either the saved values or the formulas.
            formulas = openpyxl.load_workbook(file, read_only=True)
            sheet, sample = _choose(path, book, formulas, wanted)
            width = max((len(record.cells) for record in sample), default=0)
            records = _records(sheet, formulas, width)
            first = list(islice(records, SAMPLE_RECORDS))
            yield from table_rows(str(path), first, records, wanted, grid=True)
        except (BadZipFile, KeyError, ValueError, SyntaxError) as error:
            raise job_error(f"{path} is damaged, encrypted or no xlsx workbook: {error}") from None


def _choose(
    path: Path, book: Any, formulas: Any, wanted: Collection[str]
) -> tuple[Any, list[TableRecord]]:
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    samples = {sheet: list(islice(_records(sheet, formulas), SAMPLE_RECORDS)) for sheet in visible}
    ranks = {
        sheet: max(record.wanted_in(wanted) for record in sample)
        for sheet, sample in samples.items()
        if sample
    }
    best = [sheet for sheet, rank in ranks.items() if rank == max(ranks.values())]
    if not best:
        raise job_error(f"{path} has no rows")
    if len(best) > 1:
        titles = ", ".join(repr(sheet.title) for sheet in best)
        raise job_error(
            f"{path} has several sheets that could be meant ({titles}): hide the others"
        )
    return best[0], samples[best[0]]


def _records(sheet: Any, formulas: Any, width: int = 0) -> Iterator[TableRecord]:
    twin = formulas[sheet.title]
    for each in (sheet, twin):
        each.reset_dimensions()  # many programs state them wrongly
    for number, (cells, sources) in enumerate(zip(sheet.rows, twin.rows, strict=True), 1):
        texts = [_text(cell) for cell in cells] + [""] * (width - len(cells))
        broken = None
        for at, (cell, source) in enumerate(zip(cells, sources, strict=True)):
            # A formula whose saved value is empty text has the type "str".
            if source.data_type == "f" and cell.value is None and cell.data_type != "str":
                texts[at] = "="
                broken = broken or (
                    f"has a formula with no saved value in {source.coordinate}: "
                    "open the workbook in Excel or LibreOffice, and save it"
                )
        record = TableRecord(f"sheet row {number}", texts, broken)
        if record.filled:
            yield record


def _text(cell: Any) -> str:
    match cell.value:
        case None:
            return ""
        case bool(value):
            return "TRUE" if value else "FALSE"
        case int(value) | float(value) if re.fullmatch(r"0+(\.0+)?", cell.number_format or ""):
            # Zeros that the format adds are kept, as in 007 and 1.10. No digit is rounded away.
            whole, _, decimals = cell.number_format.partition(".")
            shown = f"{value:.{len(decimals)}f}"
            size = len(whole) + len(decimals) + bool(decimals) + (value < 0)
            return shown.zfill(size) if float(shown) == value else f"{value:.15g}"
        case float(value):
            return f"{value:.15g}"  # all that a spreadsheet keeps
        case datetime() as value if value.time() == time():
            return value.date().isoformat()
        case date() | time() as value:
            return value.isoformat()
        case value:
            return re.sub(r"_x000[dD]_\n?", "\n", str(value))  # Excel's spelling of CR

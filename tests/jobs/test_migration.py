"""Jobs that commit 3de28fd began, and that were stopped before their last row, `stop`."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.jobs.bench import Bench


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data/3de28fd/jobs", tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("in.csv", "table.csv"),
        ("in.jsonl", "lines.jsonl"),
        ("in.parquet", "typed.jsonl"),
        ("in.parquet", "typed.parquet"),
    ],
)
async def test_they_resume_and_leave_no_waiting_rows(folder, source, output):
    bench = Bench(folder, source, output)
    await bench.run()
    assert (bench.asked, bench.tally.failures) == (["stop"], {})
    assert set(folder.glob(f"*{output}*")) == {bench.output, bench.journal}


async def test_waiting_rows_that_were_edited_are_the_users(folder):
    with (waiting := folder / "table.csv.jsonl").open("a") as file:
        file.write("{}\n")
    await Bench(folder, "in.csv", "table.csv").run()
    assert waiting.read_text().endswith("{}\n")


async def test_a_parquet_file_that_one_began_gets_its_own_types(folder):
    await (bench := Bench(folder, "in.parquet", "typed.parquet")).run()
    given = pq.read_table(bench.source)
    assert pq.read_table(bench.output).select(given.column_names) == given

import signal
from decimal import Decimal

import duckdb
import numpy as np
import pytest

from slotwise.data.source import as_source
from slotwise.jobs import query
from slotwise.jobs.select import select
from slotwise_protocol.errors import SlotwiseError
from tests.cli.command import finish, read_rows, start, write_rows
from tests.jobs.bench import Bench


@pytest.fixture
def run(tmp_path):
    def run(rows, sql, output="out.jsonl", **more):
        source = write_rows(tmp_path / "in.jsonl", rows) if isinstance(rows, list) else rows
        select(as_source(source), sql, tmp_path / output, **more)
        return read_rows(tmp_path / output) if output.endswith("jsonl") else tmp_path / output

    return run


def files(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


def test_it_explodes_scores_and_reshapes(run):
    rows = [{"id": 1, "response": {"questions": ["a", "b"]}}, {"id": 2, "response": None}]
    exploded = run(
        rows, "SELECT id, unnest(response.questions) AS q FROM input WHERE 'é;' > ''; -- done"
    )
    assert exploded == [{"id": 1, "q": "a"}, {"id": 1, "q": "b"}]
    rows = [{"q": "a", "r": r, "p": {"1": 1 - p, "2": p}} for r, p in (("x", 0.25), ("y", 0.5))]
    best = """
        SELECT [{role: 'user', content: q}, {role: 'assistant', content: r}] AS messages,
            p['1'] + 2 * p['2'] AS score, 0.5 AS weight
        FROM input QUALIFY row_number() OVER (PARTITION BY q ORDER BY score DESC) = 1
    """
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "y"}]
    assert run(rows, best) == [{"messages": chat, "score": 1.5, "weight": 0.5}]


def test_values_pass_through_as_they_were(run):
    calls = [{"arguments": {"city": "Oslo"}}, {"arguments": {"days": 2}}]
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": None, "x": calls}]
    first = {"id": "007", "on": "2024-01-02T10:00:00Z", "mixed": 1, "chat": chat, "big": 10**30}
    last = first | {"on": "01/02/2024", "mixed": {"a": "\u2028"}, "chat": [], "late": 2**60 + 1}
    found = run([first] * 2100 + [last], "FROM input")
    assert (found[0], found[-1]) == (first | {"late": None}, last)


def test_a_table_is_text_and_its_header_is_known_by_the_query(run, tmp_path):
    (source := tmp_path / "in.csv").write_text("Scores, May\n\nid;score\n007;10\n008;9\n")
    assert run(source, "SELECT id FROM input WHERE score::INT > 9") == [{"id": "007"}]


def test_parquet_keeps_its_types(run, tmp_path):
    made = """SELECT [0.1::FLOAT] AS embedding, DATE '2024-01-02' AS day, [{a: 1.10}] AS prices"""
    duckdb.sql(made).write_parquet(str(source := tmp_path / "in.parquet"))
    table = duckdb.read_parquet(
        str(run(source, "SELECT *, sum(1) OVER () FROM input", "o.parquet"))
    )
    assert table.types == ["FLOAT[]", "DATE", "STRUCT(a DECIMAL(3,2))[]", "BIGINT"]
    assert table.fetchall()[0][2] == [{"a": Decimal("1.10")}]
    as_text = [{"day": "2024-01-02", "prices": [{"a": "1.10"}]}]
    assert run(source, "SELECT day, prices FROM input") == as_text
    duckdb.sql("SELECT encode('é') AS text").write_parquet(str(source))
    assert run(source, "SELECT upper(text) AS text FROM input") == [{"text": "É"}]


def test_mixed_values_are_text_in_parquet(run):
    rows = [{"chat": [{"content": "hi"}, None]}, {"chat": [{"content": [1]}]}]
    found = duckdb.read_parquet(str(run(rows, "FROM input", "out.parquet"))).fetchall()
    assert found == [([{"content": "hi"}, None],), ([{"content": "[1]"}],)]


async def test_float32_vectors_stay_so_through_a_batch_job(tmp_path):
    vector = np.random.default_rng(0).normal(size=64)
    row = {"prompt": "a", "single": vector.astype(np.float32).tolist(), "double": vector.tolist()}
    bench = Bench(tmp_path, output="out.parquet").given([row, row | {"single": None}])
    await bench.run()
    table = duckdb.read_parquet(str(bench.output)).select('single, "double"')
    assert table.types == ["FLOAT[]", "DOUBLE[]"]
    assert table.fetchall()[0] == (row["single"], row["double"])


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("SELEC 1", "syntax error"),
        ("SELECT nope FROM input", '"nope" not found'),
        ("SELECT a::INT FROM input", "Could not convert"),
        ("SELECT *, 1 AS A FROM input", "two columns named"),
        ("", "one SELECT"),
        ("FROM input; FROM input", "one SELECT"),
        ("COPY input TO 'FOLDER/copy.csv'", "one SELECT"),
        ("FROM 'FOLDER/in.jsonl'", "only the table `input`"),
    ],
)
def test_a_bad_query_changes_no_file(run, tmp_path, sql, cause):
    run([{"a": "x"}], "FROM input")
    before = files(tmp_path)
    for output, overwrite in (("out.jsonl", True), ("new.csv", False)):
        with pytest.raises(SlotwiseError, match=cause):
            run([{"a": "x"}], sql.replace("FOLDER", str(tmp_path)), output, overwrite=overwrite)
    assert files(tmp_path) == before


def test_a_broken_row_stops_it(run, tmp_path):
    with pytest.raises(SlotwiseError, match=r"row 2 of .*line 2"):
        run([{"a": 1}, "broken"], "FROM input")
    assert list(tmp_path.iterdir()) == [tmp_path / "in.jsonl"]


def test_no_rows_are_a_result(run, tmp_path):
    for _ in range(2):
        assert run([{"a": 1}], "FROM input WHERE a > 1") == []
        (tmp_path / "out.jsonl").unlink()
    assert run([{"a": 1}], "FROM input WHERE a > 1", "out.csv").read_text() == '\ufeff"a"\n'


async def test_it_replaces_only_its_own_file(run, tmp_path):
    rows = [{"prompt": "a"}]
    run(rows, "FROM input")
    assert run(rows, "SELECT 1 AS n") == [{"n": 1}]
    await Bench(tmp_path).refuses("another kind of job")
    write_rows(tmp_path / "out.jsonl", [{"edited": True}])
    write_rows(tmp_path / "mine.jsonl", rows)
    await Bench(tmp_path, output="job.jsonl").run()
    causes = {"out": "was edited", "mine": "not this job's", "job": "another job"}
    for name, cause in causes.items():
        before = files(tmp_path)
        with pytest.raises(SlotwiseError, match=f"{cause}.*--overwrite"):
            run(rows, "FROM input", f"{name}.jsonl")
        assert files(tmp_path) == before
        assert run(rows, "FROM input", f"{name}.jsonl", overwrite=True) == rows
    with pytest.raises(SlotwiseError, match="destroy the input"):
        run(rows, "FROM input", "in.jsonl", overwrite=True)


def test_the_same_command_gives_the_same_rows(run, tmp_path):
    rows = [{"n": n} for n in range(3000)]
    sql = "SELECT n % 700 AS k, first(n), random(), uuid() FROM input GROUP BY k"
    assert run(rows, sql) == run(rows, sql, "other.jsonl")
    timed = run(rows, "SELECT now(), count(*) AS n FROM input")
    (left := tmp_path / ".out.jsonl.slotwise").mkdir()  # as a kill leaves it
    (left / "draft.jsonl").write_text("torn")
    assert run(rows, "SELECT now(), count(*) AS n FROM input") == timed
    assert not left.exists()
    assert run(rows[1:], "SELECT now(), count(*) AS n FROM input")[0]["n"] == 2999


def test_work_that_cannot_spill_gets_more_memory(run, monkeypatch):
    monkeypatch.setattr(query, "MEMORY_LIMIT", "1MiB")
    rows = [{"text": "x" * 1000}] * 2000
    found = run(rows, "SELECT list(text) AS texts FROM input")
    assert found == [{"texts": ["x" * 1000] * 2000}]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_query_and_leaves_nothing(tmp_path, number):
    source = write_rows(tmp_path / "in.jsonl", [{"a": 1}])
    endless = "SELECT sum(hash(range)) FROM range(1000000000000000)"
    process = start("select", source, endless, "-o", tmp_path / "out.jsonl")
    while b"Running the query" not in process.stderr.readline():
        assert process.poll() is None
    process.send_signal(number)
    assert finish(process).returncode == 128 + number
    assert list(tmp_path.iterdir()) == [source]

import shutil
import sqlite3
from contextlib import closing

import anyio
import pytest
from msgspec.structs import replace

from slotwise import client
from slotwise.jobs import flight
from slotwise.jobs.job import open_job
from slotwise.jobs.recipe import Recipe
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.request import Options
from tests.cli.command import read_rows, write_rows

OPTIONS = Options(max_tokens=8, ignore_eos=True, seed=1)


@pytest.fixture(scope="module")
async def model(tiny_model):
    # One slot, so that rounding does not depend on which rows share a step.
    async with client.open(tiny_model(), threads=1, slots=1, kv_tokens=512) as model:
        yield model


class Bench:
    def __init__(self, folder, path, model):
        self.source = write_rows(folder / "in.jsonl", [{"id": i, "prompt": "hi"} for i in range(6)])
        self.output = folder / "out.jsonl"
        self.journal = folder / "out.jsonl.journal"
        self.path, self.model = path, model

    def open(self, limit=None, overwrite=False, options=OPTIONS, **recipe):
        recipe = Recipe(options=options, **recipe)
        return open_job(self.source, self.output, recipe, lambda: self.path, limit, overwrite)

    async def run(self, model=None, max_queue=8192, **changes):
        with self.open(**changes) as job:
            await job.run(model or self.model, max_queue)
        return self.output.read_bytes()

    async def refuses(self, cause, **changes):
        before = self.output.read_bytes()
        with pytest.raises(SlotwiseError, match=f"{cause}.*--overwrite"):
            await self.run(**changes)
        assert self.output.read_bytes() == before


class Faulty:
    """The real model, with `fault(number of the call)` awaited before each request."""

    def __init__(self, model, fault):
        self.model, self.info, self.fault = model, model.info, fault
        self.calls = self.live = self.most_live = self.answered = 0

    async def generate(self, prompt, **options):
        self.calls += 1
        self.live += 1
        self.most_live = max(self.most_live, self.live)
        await self.fault(self.calls)
        answer = await self.model.generate(prompt, **options)
        self.live -= 1
        self.answered += 1
        return answer


@pytest.fixture
def bench(tmp_path, tiny_model, model):
    return Bench(tmp_path, tiny_model(), model)


async def test_own_fields_are_kept_to_the_digit(bench):
    own = '"z":123456789012345678901234567890,"prompt":"hi","a":[1.10, 1e400],'
    bench.source.write_text(f'{{{own}"error":1,"input_error":2,"choice":3}}')
    written = (await bench.run()).decode()
    assert written.startswith(f'{{{own}"input_input_error":1,"input_error":2,"choice":3,"response"')


async def test_answers_depend_on_seed_and_position_but_not_on_stops(bench):
    whole = await bench.run()
    assert len({row["response"] for row in read_rows(bench.output)}) == 6
    assert await bench.run(overwrite=True, options=replace(OPTIONS, seed=2)) != whole
    assert (await bench.run(overwrite=True, limit=2)).count(b"\n") == 2
    assert await bench.run(options=replace(OPTIONS, seed=None)) == whole
    assert await bench.run(limit=1) == whole


async def test_appended_rows_and_a_moved_model_resume(bench, tmp_path):
    before = await bench.run()
    bench.path = shutil.copy(bench.path, tmp_path / "moved.gguf")
    bench.source.write_text(bench.source.read_text().replace("\n", "\r\n\n") + '{"prompt": "new"}')
    assert (await bench.run()).startswith(before)
    assert [row["prompt"] for row in read_rows(bench.output)] == ["hi"] * 6 + ["new"]


async def test_a_lost_or_torn_output_comes_back_from_the_journal(bench):
    whole = await bench.run()
    for torn in (whole[:-9], b"", whole[:300].ljust(len(whole), b"\0")):
        bench.output.write_bytes(torn)
        with bench.open() as job:
            assert job.tally.done == 6
        assert bench.output.read_bytes() == whole


async def test_changes_are_refused_by_name(bench, tiny_model):
    whole = await bench.run()
    await bench.refuses("--top-k was 40 and is now 7", options=replace(OPTIONS, top_k=7))
    await bench.refuses("--seed was 1 and is now 2", options=replace(OPTIONS, seed=2))
    await bench.refuses("--prompt was unset", prompt="{{id}}")
    rows = bench.source.read_text()
    bench.source.write_text(rows.replace('"id": 3', '"id": 9'))
    await bench.refuses("row 4 of .* has changed")
    await bench.refuses("row 4 of .* has changed", limit=1)
    bench.source.write_text(rows.splitlines()[0])
    await bench.refuses("now ends at row 1")
    bench.source.write_text(rows)
    for edited in (whole.replace(b'"id":3', b'"id":9'), whole + b"{}\n"):
        bench.output.write_bytes(edited)
        await bench.refuses("edited")
    bench.output.write_bytes(whole)
    bench.path = tiny_model(seed=1)
    await bench.refuses("the model")


async def test_an_unusable_journal_is_replaced_only_when_asked(bench):
    whole = await bench.run()
    with closing(sqlite3.connect(bench.journal)) as database:
        database.execute("PRAGMA user_version = 2")
    await bench.refuses("newer")
    bench.journal.write_text("my notes " * 100)
    await bench.refuses("no usable journal")
    assert await bench.run(overwrite=True) == whole


async def test_two_runs_cannot_share_an_output(bench):
    with bench.open():
        with pytest.raises(SlotwiseError, match="another run"):
            await bench.run(overwrite=True)
        assert bench.output.exists()


async def test_an_unavailable_runner_stops_the_job_and_fails_no_row(bench):
    async def fault(call):
        if call == 4:
            raise SlotwiseError(ErrorCode.UNAVAILABLE, "gone")

    with pytest.raises(SlotwiseError, match="gone"):
        await bench.run(Faulty(bench.model, fault), max_queue=1)
    assert [row["id"] for row in read_rows(bench.output)] == [0, 1, 2]
    await bench.run()
    assert [row["error"] for row in read_rows(bench.output)] == [None] * 6


@pytest.mark.parametrize(("max_queue", "max_bytes"), [(5, 1 << 20), (100, 1500)])
async def test_a_slow_row_idles_no_other_and_few_are_in_flight(
    bench, monkeypatch, max_queue, max_bytes
):
    async def fault(call):
        while call == 1 and slow.answered < 5:
            await anyio.sleep(0.01)

    monkeypatch.setattr(flight, "MAX_BYTES", max_bytes)
    slow = Faulty(bench.model, fault)
    await bench.run(slow, max_queue, options=replace(OPTIONS, n=2))
    assert slow.most_live == 2
    assert [(row["id"], row["choice"]) for row in read_rows(bench.output)] == [
        (i, choice) for i in range(6) for choice in (0, 1)
    ]

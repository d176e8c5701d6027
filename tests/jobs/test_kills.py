"""The killing runs in a process of its own, which has no threads and so can fork."""

import subprocess
import sys
import time
from multiprocessing import get_context
from pathlib import Path
from random import Random

import anyio

from slotwise.jobs import job, recorder
from slotwise_protocol.request import JsonSchema
from tests.jobs.bench import Bench, said
from tests.waiting import PATIENCE_S


def prepare(folder):
    async def script(text, options):
        await anyio.sleep(options.seed % 5 / 1000)
        return [said(str(options.seed), "length" if options.seed % 3 == 0 else "stop")] * options.n

    bench = Bench(folder)
    bench.script = script
    return bench


async def run(bench, **how):
    return await bench.run(constraint=JsonSchema("{}"), n=2, retries=1, **how)


async def test_a_job_killed_at_20_random_moments_gives_the_same_rows(tmp_path):
    rng = Random(1)
    rows = [{"id": i, "prompt": str(rng.randrange(200)).ljust(150, ".")} for i in range(1500)]
    alone = Bench(tmp_path, output="alone.jsonl").given(rows)
    killed = prepare(tmp_path)
    alone.script = killed.script
    whole = await run(alone)
    command = [sys.executable, "-m", "tests.jobs.test_kills", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    assert await run(killed) == whole
    assert 0 < len(killed.asked) < len(alone.asked)


def kill_repeatedly(folder):
    def survey_then_say_so(*arguments, survey=job.survey):
        found = survey(*arguments)
        surveyed.set()
        return found

    job.survey = survey_then_say_so
    recorder.SAVE_EVERY_S = 0  # so that many kills land in a write
    rng, fork, bench = Random(2), get_context("fork"), prepare(folder)
    whole = (folder / "alone.jsonl").read_bytes()
    anyio.run(anyio.sleep, 0)  # imports the event loop once for all
    for _ in range(20):
        surveyed = fork.Event()
        process = fork.Process(target=anyio.run, args=[lambda: run(bench, max_queue=4)])
        process.start()
        assert surveyed.wait(PATIENCE_S)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.join()
        assert process.exitcode == -9
        assert whole.startswith(bench.output.read_bytes())


if __name__ == "__main__":
    kill_repeatedly(Path(sys.argv[1]))

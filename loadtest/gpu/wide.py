"""The `wide` workload, through `slotwise batch`."""

import re
import sys
import time
from pathlib import Path

import msgspec

from loadtest.answers import NotWhole
from loadtest.command import CannotRun
from loadtest.gpu.report import Speed
from loadtest.race.workloads import Workload
from loadtest.servers import ChildProcess

# The job's own clock runs from when the model is ready until the last row ends.
_SUMMARY = re.compile(r"generated in [\d,.]+ s: ([\d,]+) tokens/s(?:, ([\d.]+)% of the time)?")
_KERNELS = re.compile(r" runs on (.+)")


def run_job(model: Path, workload: Workload, folder: Path) -> Speed:
    source, target, log = (folder / f"wide{end}" for end in (".jsonl", "-answers.jsonl", ".log"))
    rows = ({"prompt": request.prompt} for request in workload.requests)
    source.write_bytes(msgspec.json.Encoder().encode_lines(rows))
    max_tokens = workload.requests[0].max_tokens
    command = [sys.executable, "-m", "slotwise", "batch", model, source, "-o", target]
    command += ["--overwrite", "--replicas=1", "--raw", "--ignore-eos", "--seed=0"]
    began = time.monotonic()
    with ChildProcess([*command, f"--max-tokens={max_tokens}"], {}, log) as job:
        if job.popen.wait():
            raise CannotRun(f"slotwise batch failed: {job.last_lines()}")
    whole_s = time.monotonic() - began
    answers = msgspec.json.Decoder().decode_lines(target.read_bytes())
    counts = [answer["usage"]["completion_tokens"] for answer in answers]
    if counts != [max_tokens] * len(workload.requests):
        raise NotWhole("a row is missing, or has fewer tokens than were asked for")
    said = log.read_text()
    if not (summary := _SUMMARY.search(said)):
        raise CannotRun(f"slotwise batch gave no speed: {job.last_lines()}")
    kernels, *after_restarts = _KERNELS.findall(said)
    if after_restarts:
        raise NotWhole(f"the runner was restarted: see {log.name}")
    made, (rate, percent) = sum(counts), summary.groups()
    whole = f"The whole command took {whole_s:.1f} s, which is {made / whole_s:,.0f} a second"
    return Speed(
        workload=workload.name,
        server="slotwise",
        output_tokens=made,
        took_s=made / float(rate.replace(",", "")),
        outside_share=1 - float(percent) / 100 if percent else None,
        notes=f"{kernels}. {whole}",
    )

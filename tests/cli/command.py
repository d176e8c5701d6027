"""Drives the real command as a subprocess."""

import json
import os
import subprocess
import sys
import time

import psutil

# Token 65 is "A" in the tiny models, so answers are known exactly.
SAY_A = ("--logit-bias", "65=100")


def start(*arguments, env=None, **popen):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("SLOTWISE_")}
    clean |= {"SLOTWISE_THREADS": "1", "SLOTWISE_KV_TOKENS": "8192", "HF_HUB_OFFLINE": "1"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(
        [sys.executable, "-m", "slotwise", *map(str, arguments)],
        env=clean | (env or {}),
        start_new_session=True,
        **pipes | popen,
    )


def finish(process, stdin=b""):
    stdout, stderr = process.communicate(stdin)
    assert b"Traceback" not in stderr, stderr.decode()
    assert b"internal error" not in stderr, stderr.decode()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr.decode())


def slotwise(*arguments, stdin=b"", **options):
    return finish(start(*arguments, **options), stdin)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def wait_for_rows(process, path, count):
    while not path.exists() or path.read_bytes().count(b"\n") < count:
        assert process.poll() is None, process.stderr.read().decode()
        time.sleep(0.02)


def child_pids(process):
    found = psutil.Process(process.pid).children(recursive=True)
    assert found
    return [child.pid for child in found]

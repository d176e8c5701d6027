"""How each contender is set up for a workload."""

import math
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from pathlib import Path

import psutil

from loadtest.client import LoadClient, OllamaClient
from loadtest.command import CannotRun, ignore_variables, positive
from loadtest.race.results import Entrant
from loadtest.race.workloads import Workload
from loadtest.servers import (
    OLLAMA_MODEL,
    ServerProcess,
    llama_server,
    ollama_server,
    openvino_server,
    slotwise_server,
)
from slotwise.models.resolve import resolve
from slotwise.placement.host import usable_cores

_CELL_BLOCK = 256
# llama-server ends an answer just short of a full window, and drafts need room too.
_SPARE_CELLS = 64
_DEFAULT_CACHE_MIB = 8192
_OPENVINO_BLOCK = 32


def parser_for(module: str, description: str) -> ArgumentParser:
    """With the options that the race and the timing of other interfaces share."""
    parser = ArgumentParser(f"python -m {module}", description=description, allow_abbrev=False)
    add, count, real = parser.add_argument, positive(int), positive(float)
    add("model", metavar="MODEL")
    add("--threads", type=count, default=usable_cores(), metavar="N", help="for all (%(default)s)")
    add("--scale", type=real, default=1.0, metavar="X", help="multiplies all counts, to rehearse")
    return parser


def prepare(options: Namespace) -> None:
    """Gives every contender the same file, and no settings but ours."""
    options.model = resolve(options.model).absolute()
    ignore_variables("SLOTWISE_", "LLAMA_ARG_", "OLLAMA_")


def slots_of(setting: str) -> int:
    slots = dict(pairwise(setting.split())).get("-np", "")
    if not slots.isdecimal() or not int(slots):
        raise CannotRun(f"a llama-server setting needs -np N, and {setting!r} has none")
    return int(slots)


def llama_flags(setting: str, workload: Workload, threads: int) -> list[str]:
    cache_mib = max(_DEFAULT_CACHE_MIB, psutil.virtual_memory().total // 2 // 2**20)
    return shlex.split(
        f"-t {threads} -tb {threads} -ngl all -fa on -c {slots_of(setting) * _window(workload)} "
        f"--cache-ram {cache_mib} {setting}"
    )


def _window(workload: Workload) -> int:
    return math.ceil((workload.longest + _SPARE_CELLS) / _CELL_BLOCK) * _CELL_BLOCK


@contextmanager
def start(
    options: Namespace, entrant: Entrant, workload: Workload, scratch: Path, log: Path
) -> Iterator[tuple[ServerProcess, LoadClient]]:
    (contender, setting), model, threads = entrant, options.model, options.threads
    starting: AbstractContextManager[ServerProcess]
    if contender == "llama-server":
        flags = llama_flags(setting, workload, threads)
        starting = llama_server(options.llama_server, model, flags, log)
    elif contender == "openvino":
        # Room for every request, so that it never grows its cache or evicts a prefix.
        blocks = sum(r.cells // _OPENVINO_BLOCK + 1 for r in (workload.warm_up, *workload.sent))
        arguments = model, threads, blocks, setting, *workload.bos
        starting = openvino_server(options.openvino, arguments, log)
    elif contender == "ollama":
        starting = ollama_server(options.ollama, model, _window(workload), scratch, log)
    else:
        flags = ["--kernels", "ggml"] if contender == "slotwise-ggml" else setting.split()
        starting = slotwise_server(model, ["--threads", str(threads), *flags], log)
    with starting as server:
        if contender == "ollama":
            # It has no ignore_eos, so its answers may stop early.
            yield server, OllamaClient(server.endpoint, OLLAMA_MODEL, exact=False, threads=threads)
        else:
            yield server, LoadClient(server.endpoint, model.name, exact=True)

"""Starts each contender cold, on a loopback port that it picks itself."""

import os
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from loadtest import peers
from loadtest.endpoint import Endpoint
from loadtest.program import CannotRun, Program
from loadtest.race.dialects import Dialect, Ollama, OpenAI
from loadtest.race.runs import LLAMA_SERVER, OLLAMA, OPENVINO, SLOTWISE, SLOTWISE_GGML, Entrant
from loadtest.race.workloads import SWEEP, Workload
from loadtest.server import serving
from loadtest.wholeness import excerpt

OLLAMA_SLOTS = 8
OPENVINO_SETTINGS = ("paced", "eager")
_CELL_BLOCK = 256
# llama-server ends an answer just short of a full window, and drafts need room too.
_SPARE_CELLS = 64
_DEFAULT_CACHE_MIB = 8192
_OPENVINO_SERVER = Path(__file__).with_name("openvino_server.py")
_OPENVINO_BLOCK = 32


class Started(NamedTuple):
    program: Program
    url: str
    dialect: Dialect


def ignore_settings_in_environment() -> None:
    """The user's variables would change the contenders' settings unseen."""
    for name in [*os.environ]:
        if name.startswith(("SLOTWISE_", "LLAMA_ARG_", "OLLAMA_")) and name != "SLOTWISE_CACHE":
            del os.environ[name]


def llama_settings(workload: Workload, size: str) -> list[str]:
    """The likely winner comes first, so that the others are abandoned early."""
    n = workload.clients
    if workload.name == "copy":
        settings = ["-np 1", "-np 1 --spec-type ngram-simple"]
    elif workload.name in SWEEP:
        widths = min(n, 32), min(n, 8), n
        settings = [f"-np {width}{pool}" for width in widths for pool in (" -kvu", "")]
    else:
        few, many = ["-np 4 -kvu", "-np 8"], [f"-np {n}", f"-np {n} -kvu"]
        if n == 1 or size == "gpu" or workload.name == "short":
            settings = many + [f"-np {n // 4}"] * (n > 32) + few
        else:
            settings = (few[::-1] if workload.name == "unique" else few) + many
    if workload.name == "single":
        settings.append("-np 1 --spec-type ngram-simple")
    endings = ("", " -bs") if size == "gpu" else ("",)
    return list(dict.fromkeys(setting + end for setting in settings for end in endings))


def slots_of(setting: str) -> int:
    slots = dict(pairwise(setting.split())).get("-np", "")
    if not slots.isdecimal() or not int(slots):
        raise CannotRun(f"a llama-server setting needs -np N, and {setting!r} has none")
    return int(slots)


@dataclass(frozen=True)
class Contenders:
    model: Path
    threads: int
    llama_server: Path | None
    # The Python of an environment that has OpenVINO GenAI.
    openvino: Path | None
    ollama: Path | None
    scratch: Path

    def start(
        self, entrant: Entrant, workload: Workload, log: Path
    ) -> AbstractContextManager[Started]:
        contender, setting = entrant
        window = -(-(workload.longest + _SPARE_CELLS) // _CELL_BLOCK) * _CELL_BLOCK
        if contender == SLOTWISE:
            return self._slotwise(setting, log)
        if contender == SLOTWISE_GGML:
            return self._slotwise("--kernels ggml", log)
        if contender == LLAMA_SERVER:
            return self._llama_server(setting, window, log)
        if contender == OPENVINO:
            return self._openvino(setting, workload, log)
        assert contender == OLLAMA
        return self._ollama(window, log)

    @contextmanager
    def _slotwise(self, setting: str, log: Path) -> Iterator[Started]:
        flags = ["--threads", str(self.threads), *setting.split()]
        with serving(str(self.model), flags, None, log) as server:
            yield Started(server, server.endpoint.url, OpenAI())

    @contextmanager
    def _llama_server(self, setting: str, window: int, log: Path) -> Iterator[Started]:
        cache_mib = max(_DEFAULT_CACHE_MIB, psutil.virtual_memory().total // 2 // 2**20)
        flags = shlex.split(
            f"-t {self.threads} -tb {self.threads} -ngl all -fa on -c {slots_of(setting) * window} "
            f"--cache-ram {cache_mib} {setting}"
        )
        assert self.llama_server
        with peers.llama_server(self.llama_server, self.model, flags, log) as (program, endpoint):
            yield Started(program, endpoint.url, OpenAI())

    @contextmanager
    def _openvino(self, setting: str, workload: Workload, log: Path) -> Iterator[Started]:
        # Room for every request, so that it never grows its cache or evicts a prefix.
        blocks = sum(r.cells // _OPENVINO_BLOCK + 1 for r in (workload.warm_up, *workload.sent))
        # -I keeps our modules, and PYTHONPATH, out of OpenVINO's environment.
        command = [self.openvino, "-I", _OPENVINO_SERVER, self.model, self.threads, blocks]
        with Program.running([*map(str, command), setting], {}, log, peers.GRACE_S) as program:
            yield Started(program, program.logged(r"listening on (http://\S+)\n"), OpenAI())

    @contextmanager
    def _ollama(self, window: int, log: Path) -> Iterator[Started]:
        """The warm-up request loads the model."""
        env = {
            "HOME": str(self.scratch),
            "OLLAMA_HOST": "127.0.0.1:0",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NUM_PARALLEL": str(OLLAMA_SLOTS),
            "OLLAMA_CONTEXT_LENGTH": str(window),
            "OLLAMA_FLASH_ATTENTION": "1",
            "OLLAMA_KEEP_ALIVE": "-1",
        }
        with Program.running([str(self.ollama), "serve"], env, log, peers.GRACE_S) as program:
            url = "http://" + program.logged(r"Listening on (127\.0\.0\.1:\d+)\s")
            if not Endpoint(url).json("/api/tags")["models"]:
                recipe = self.scratch / "Modelfile"
                recipe.write_text(f'FROM "{self.model}"\n')
                command = [str(self.ollama), "create", "race", "-f", str(recipe)]
                env = os.environ | env | {"OLLAMA_HOST": url}
                if (made := subprocess.run(command, env=env, capture_output=True)).returncode:
                    raise CannotRun(f"ollama create failed: {excerpt(made.stderr[-200:])}")
            yield Started(program, url, Ollama("race", self.threads))

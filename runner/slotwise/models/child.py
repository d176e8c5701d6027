"""Downloads and conversions run in a child process.

The caller never holds their imports or their memory, and can stop them at any point, even inside
Xet's native threads. The child sends JSON lines. The end of its input tells it to stop, so it
does not outlive its caller.
"""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgspec

from slotwise.models.cache import cache_root
from slotwise.models.header import read_header
from slotwise.models.names import HubName
from slotwise.models.progress import Progress
from slotwise_protocol.errors import ErrorCode, Problem, SlotwiseError

REPEAT_S = 0.25
CLEAN_UP_S = 1.0


class Download(msgspec.Struct, tag=True):
    name: HubName


class Convert(msgspec.Struct, tag=True):
    folder: str
    target: str
    quant: str


class ConvertAgain(msgspec.Struct, tag=True):
    repo: str
    label: str
    may_download: bool


class DownloadAdapter(msgspec.Struct, tag=True):
    name: HubName


class ConvertAdapter(msgspec.Struct, tag=True):
    folder: str
    name: str
    base: str
    target: str


ChildTask = Download | Convert | ConvertAgain | DownloadAdapter | ConvertAdapter


class _ProgressReport(msgspec.Struct, tag=True):
    what: str
    done_bytes: int
    total_bytes: int


class _Result(msgspec.Struct, tag=True):
    path: str = ""
    problem: Problem | None = None


def run_in_child(task: ChildTask, progress: Progress) -> Path:
    command = [sys.executable, "-P", "-m", __name__, msgspec.json.encode(task).decode()]
    # A session of its own: Ctrl-C reaches only us, and the child is interrupted once.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as child:
        assert child.stdout
        try:
            for line in child.stdout:
                match msgspec.json.decode(line, type=_ProgressReport | _Result):
                    case _ProgressReport(what, done_bytes, total_bytes):
                        progress(what, done_bytes, total_bytes)
                    case _Result(path, problem=None):
                        return Path(path)
                    case _Result(problem=Problem() as problem):
                        raise SlotwiseError.of(problem)
        finally:
            child.communicate()
    raise SlotwiseError(
        ErrorCode.LOAD_FAILED,
        f"The process that fetches the model ended with status {child.returncode}. "
        "Check that memory is free, and try again.",
    )


class _Parent:
    """The child's connection to the process that started it."""

    def __init__(self) -> None:
        self.pipe = os.dup(1)
        os.dup2(2, 1)
        self.lock = threading.Lock()
        self.last: _ProgressReport | None = None

    def progress(self, what: str, done_bytes: int, total_bytes: int) -> None:
        with self.lock:
            self.last = _ProgressReport(what, done_bytes, total_bytes)
            self.send(self.last)

    def send(self, reply: _ProgressReport | _Result) -> None:
        try:
            os.write(self.pipe, msgspec.json.encode(reply) + b"\n")
        except BrokenPipeError:
            return  # The caller is gone, which `watch` is about to see.

    def watch(self) -> None:
        # Repeats give the caller's callback its chance to stop a stalled download.
        while not select.select([0], [], [], REPEAT_S)[0]:
            with self.lock:
                if self.last:
                    self.send(self.last)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        time.sleep(CLEAN_UP_S)
        os._exit(1)


def _perform(task: ChildTask, progress: Progress) -> Path:
    """Imports only what this task needs."""
    if isinstance(task, Download | DownloadAdapter):
        from slotwise.models.download import download, download_adapter

        return (download if isinstance(task, Download) else download_adapter)(task.name, progress)
    if isinstance(task, ConvertAgain):
        from slotwise.models.download import convert_again

        return convert_again(task.repo, task.label, task.may_download, progress)

    from slotwise.models.convert.source import SourceFolder

    folder, target = Path(task.folder), Path(task.target)
    if isinstance(task, Convert):
        from slotwise.models.convert.write import Conversion
        from slotwise.models.quantize import write_quant

        write_quant(Conversion.of(SourceFolder(folder, task.folder)), target, task.quant, progress)
    else:
        from slotwise.models.convert.lora import convert_adapter

        convert_adapter(
            SourceFolder(folder, task.name), read_header(Path(task.base)), target, progress
        )
    return target


def _main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs inherit "ignore".
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Nothing here multiplies matrices.
    parent = _Parent()
    try:
        threading.Thread(target=parent.watch, daemon=True).start()
        task = msgspec.json.decode(sys.argv[1], type=ChildTask)
        try:
            reply = _Result(str(_perform(task, parent.progress)))
        except SlotwiseError as error:
            reply = _Result(problem=error.problem)
        except OSError as error:
            message = (
                f"The model could not be stored: {error}. Free some space, or set SLOTWISE_CACHE "
                f"(now {cache_root().parent}) and HF_HOME to folders that you can write."
            )
            reply = _Result(problem=Problem(ErrorCode.LOAD_FAILED, message))
        with parent.lock:
            parent.send(reply)
            os._exit(0)
    except KeyboardInterrupt:
        os._exit(1)


if __name__ == "__main__":
    _main()

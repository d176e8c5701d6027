import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from slotwise.cli import pull as cli
from slotwise.models.header import check_model
from slotwise.models.installed import find, installed
from slotwise.models.resolve import pull, resolve
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from tests.models.files import gguf_bytes, llama_repo, write_files

MODEL = {"m-Q4_0.gguf": gguf_bytes()}
RESOLVE = "import sys; from slotwise.models.resolve import resolve; print(resolve('org/m'))"


def test_a_converted_model_needs_no_hub_no_source_and_no_heavy_import(hub, tmp_path, monkeypatch):
    hub.publish("org/m", llama_repo())
    heavy = "; print({'numpy', 'gguf', 'huggingface_hub', 'llama_cpp'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", RESOLVE + heavy], text=True)
    hub.requests.clear()
    path = resolve("https://huggingface.co/ORG/m:q8_0")
    assert output.splitlines() == [str(path), "set()"]
    assert path.name == "m-Q8_0.gguf"

    shutil.rmtree(tmp_path / "hf")
    moved = (tmp_path / "slotwise").rename(tmp_path / "moved")
    monkeypatch.setenv("SLOTWISE_CACHE", str(moved))
    assert resolve("org/m") == moved / path.relative_to(tmp_path / "slotwise")
    assert hub.requests == []


def test_pull_shows_progress_and_takes_a_new_revision(hub, capsys):
    hub.publish("org/m", MODEL)
    old = cli.fetch("org/m")
    assert "Downloading m-Q4_0.gguf: 100%" in capsys.readouterr().err

    hub.publish("org/m", {"m-Q4_0.gguf": gguf_bytes(tensors=5)})
    assert cli.fetch("org/m") == old
    assert capsys.readouterr() == ("", "")

    cli.pull("org/m")
    assert capsys.readouterr().out == f"{resolve('org/m')}\n"
    assert len(check_model(resolve("org/m")).tensors) == 5


def test_a_local_folder_is_converted_once_for_each_state(tmp_path):
    folder = write_files(tmp_path / "tuned", llama_repo())
    first = resolve(str(folder))
    assert first.name == "tuned-Q8_0.gguf"
    assert resolve(str(folder), lambda *_: pytest.fail("converted twice")) == first
    (folder / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(SlotwiseError, match="architecture is t5") as caught:
        resolve(str(folder))
    assert caught.value.code == ErrorCode.BAD_MODEL


def test_a_second_caller_waits_for_the_first(hub):
    hub.publish("org/m", llama_repo())
    hub.flowing.clear()
    reports = []

    def note(what, done, total):
        reports.append((threading.get_ident(), what.split()[0]))
        if what.startswith("Waiting"):
            hub.flowing.set()

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(resolve, ["org/m"] * 2, [note] * 2)
    assert first == second
    assert sorted(hub.downloads) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert len({thread for thread, verb in reports if verb == "Converting"}) == 1


def test_the_callback_can_stop_a_stalled_download(hub, tmp_path):
    hub.publish("org/m", MODEL)
    hub.flowing.clear()
    before = set(psutil.Process().children())

    def give_up(what, done, total):
        if hub.stalled.is_set():
            raise TimeoutError

    with pytest.raises(TimeoutError):
        resolve("org/m", give_up)
    assert set(psutil.Process().children()) <= before
    assert list(tmp_path.glob("hf/hub/*/blobs/*")) == []
    assert installed() == []


@pytest.mark.parametrize("death", [signal.SIGINT, signal.SIGKILL])
def test_the_child_cleans_up_and_ends_with_its_caller(hub, tmp_path, death):
    hub.publish("org/m", MODEL)
    hub.flowing.clear()
    handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    caller = subprocess.Popen([sys.executable, "-c", handler + RESOLVE], stderr=subprocess.PIPE)
    hub.stalled.wait()
    os.kill(caller.pid, death)
    _, errors = caller.communicate()  # The child shares the pipe, so this waits for both.
    assert b"huggingface_hub" not in errors
    assert list(tmp_path.glob("hf/hub/*/blobs/*")) == []


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    hub.publish("org/m", MODEL)
    (tmp_path / "slotwise").write_text("a file in the way")
    with pytest.raises(SlotwiseError, match=r"could not be stored.*SLOTWISE_CACHE"):
        resolve("org/m")


@pytest.mark.parametrize(
    "name", ["models/no.gguf", "./org/m", "/no/such", "~nobody-here/m", "llama", "", "a\0"]
)
def test_a_missing_path_or_name_is_not_taken_to_the_hub(hub, name):
    with pytest.raises(SlotwiseError) as caught:
        resolve(name)
    assert caught.value.code == ErrorCode.MODEL_NOT_FOUND
    assert hub.requests == []


def test_find_and_pull_never_take_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"org/m.gguf": gguf_bytes()}))
    assert resolve("org/m.gguf") == tmp_path / "org/m.gguf"
    for name in ("org/m.gguf", "./org/m.gguf", str(tmp_path / "org/m.gguf")):
        assert find(name) is None
        with pytest.raises(SlotwiseError, match="Hugging Face"):
            pull(name)


def test_the_first_cache_format_still_opens(tmp_path, monkeypatch):
    monkeypatch.delenv("SLOTWISE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    record = b"""{"repo": "Org/M", "labels": {"latest": "Q8_0"}, "a_later_field": 1, "entries":
        {"Q8_0": {"revision": "abc", "file": "converted/0/m.gguf", "converter_version": 1}}}"""
    files = {
        "repos/org--m.json": record,
        "repos/torn--x.json": b"{",
        "converted/0/m.gguf": gguf_bytes(),
    }
    root = write_files(tmp_path / "slotwise/v1", files)
    assert resolve("org/m") == root / "converted/0/m.gguf"
    assert [model.name for model in installed()] == ["Org/M:Q8_0"]

import os
from contextlib import closing

import pytest

from slotwise.models import fingerprint as fingerprint_module
from slotwise.models.fingerprint import ModelFiles, fingerprint
from slotwise_protocol.errors import SlotwiseError

SIZE = 40 << 20


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("SLOTWISE_CACHE", str(tmp_path / "cache"))
    (path := tmp_path / "model.gguf").touch()
    os.truncate(path, SIZE)
    return path


@pytest.fixture
def reads(monkeypatch):
    calls, read = [], fingerprint_module._read_all
    monkeypatch.setattr(
        fingerprint_module, "_read_all", lambda *args: calls.append(args) or read(*args)
    )
    return calls


def edit_and_keep_the_date(path, offset):
    before = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"x", offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_any_one_byte_makes_another_model_and_costs_one_read(path, reads):
    seen = {fingerprint(path)}
    for offset in (0, (16 << 20) + 20_000, SIZE - 1):
        edit_and_keep_the_date(path, offset)
        seen |= {fingerprint(path), fingerprint(path)}
    assert len(seen) == len(reads) == 4


def test_an_open_model_notices_an_edit_between_its_samples(path):
    with closing(ModelFiles(path)) as files:
        path.chmod(0o600)
        files.check_unwritten()
        edit_and_keep_the_date(path, (16 << 20) + 20_000)
        with pytest.raises(SlotwiseError, match="changed under its runner"):
            files.check_unwritten()


def test_removing_an_open_model_does_not_read_it_again(path, reads):
    with closing(ModelFiles(path)) as files:
        path.unlink()
        files.check_unwritten()
    assert len(reads) == 1


def test_a_damaged_or_unusable_cache_changes_nothing(path, tmp_path, monkeypatch):
    wanted = fingerprint(path)
    (kept,) = tmp_path.glob("cache/v1/checksums/*.txt")
    kept.write_bytes(b"\xff")
    assert fingerprint(path) == wanted
    monkeypatch.setenv("SLOTWISE_CACHE", str(path))
    assert fingerprint(path) == wanted

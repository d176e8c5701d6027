"""Knows a model by its content, wherever the file lies, and notices when that content changes."""

import os
import time
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

from slotwise.models.cache import cache_root, locked, replacing
from slotwise.models.progress import no_progress
from slotwise.models.shards import shard_paths
from slotwise.settings import Settings
from slotwise_protocol.errors import ErrorCode, SlotwiseError

_HEAD_BYTES = 16 << 20  # the metadata, with the vocabulary and the chat template
_SAMPLE_BYTES = 16 << 10
_SAMPLES = 1024
_BLOCK_BYTES = 4 << 20
_THREADS = 8
_MIN_CACHED_BYTES = 32 << 20


class Stamp(NamedTuple):
    """What the file system says of a file. While it stays the same, so does the content."""

    inode: int
    size_bytes: int
    written_ns: int
    # Unlike `written_ns`, it cannot be set back. But a rename, a link or chmod moves it too.
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def stamps(files: Iterable[Path | int]) -> tuple[Stamp, ...]:
    return tuple(map(Stamp.of, map(os.stat, files)))


def fingerprint(path: Path, settings: Settings | None = None) -> str:
    """Of the weights, and of any adapter and chat template that `settings` put over them."""
    with closing(ModelFiles(path, settings)) as files:
        return files.fingerprint


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return _file_checksum(file.fileno())


class ModelFiles:
    """A model's files, held open, so that they stay the same ones if their names move."""

    def __init__(self, path: Path, settings: Settings | None = None) -> None:
        settings = settings or Settings()
        self._paths = [*shard_paths(path), *([Path(settings.lora)] if settings.lora else [])]
        self._name = path.name + " or its adapter" * bool(settings.lora)
        self._template = settings.chat_template or ""
        self._descriptors: list[int] = []
        try:
            for file in self._paths:
                self._descriptors.append(os.open(file, os.O_RDONLY))
            self._stamps = stamps(self._descriptors)
            # Journals and batches store this. Those written by 0.1.0 hold only the sample.
            self.fingerprint = self._sample() + self._checksum()
        except OSError as error:
            self.close()
            message = f"cannot read {error.filename or path}: {error.strerror}"
            raise SlotwiseError(ErrorCode.LOAD_FAILED, message) from None

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def check_same_as(self, wanted: str) -> None:
        if self.fingerprint != wanted:
            raise SlotwiseError(
                ErrorCode.UNAVAILABLE,
                f"{self._name} was replaced, and is no longer the model that was asked for. "
                "Put that one back, or start slotwise again to use the new one",
            )

    def check_in_place(self) -> None:
        """Raises if the names now lead to other files, which libllama may then have opened."""
        if [s.inode for s in stamps(self._paths)] != [s.inode for s in self._stamps]:
            raise self._changed()

    def check_unwritten(self) -> None:
        """Raises if the files have been written to since they were opened. Takes microseconds."""
        if (now := stamps(self._descriptors)) != self._stamps:
            written = any(
                (old.size_bytes, old.written_ns) != (new.size_bytes, new.written_ns)
                for old, new in zip(self._stamps, now, strict=True)
            )
            if written or not self._is_intact():
                raise self._changed()
            self._stamps = now

    def _changed(self) -> SlotwiseError:
        return SlotwiseError(ErrorCode.RUNNER_DIED, f"{self._name} changed under its runner")

    def _is_intact(self) -> bool:
        # Deleting a file changes its stamp too. Nobody can open it any more, so a sample will do.
        if not any(os.fstat(descriptor).st_nlink for descriptor in self._descriptors):
            return self.fingerprint.startswith(self._sample())
        return self.fingerprint.endswith(self._checksum())

    def _checksum(self) -> str:
        shards = "".join(map(_file_checksum, self._descriptors))
        return blake2b(shards.encode(), digest_size=8).hexdigest()

    def _sample(self) -> str:
        digest = blake2b(self._template.encode(), digest_size=16)
        for descriptor in self._descriptors:
            size = os.fstat(descriptor).st_size
            digest.update(size.to_bytes(8))
            digest.update(os.pread(descriptor, _HEAD_BYTES, 0))
            for offset in range(_HEAD_BYTES, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                digest.update(os.pread(descriptor, _SAMPLE_BYTES, offset))
        return digest.hexdigest()


def _file_checksum(descriptor: int) -> str:
    """Of all of a file. That of a large one is cached on disk until the file changes."""
    stamp = Stamp.of(status := os.fstat(descriptor))
    if stamp.size_bytes < _MIN_CACHED_BYTES:
        return _read_all(descriptor, stamp.size_bytes)
    path = cache_root() / "checksums" / f"{status.st_dev}-{stamp.inode}.txt"
    if cached := _cached_checksum(path, stamp):
        return cached
    with ExitStack() as stack:
        with suppress(OSError):  # a cache that cannot be written costs only time
            stack.enter_context(locked(path, no_progress))
        if cached := _cached_checksum(path, stamp):  # from the process that held the lock
            return cached
        _wait_for_next_tick(stamp)
        found = _read_all(descriptor, stamp.size_bytes)
        with suppress(OSError), replacing(path) as partial:
            partial.write_text(f"{tuple(stamp)}\n{found}")
        return found


def _cached_checksum(path: Path, stamp: Stamp) -> str | None:
    with suppress(OSError, ValueError):
        key, cached = path.read_text().splitlines()
        if key == str(tuple(stamp)):
            return cached
    return None


def _wait_for_next_tick(stamp: Stamp) -> None:
    """Two writes within one tick of the file system's clock leave the same stamp."""
    tick_s = 0.02 if stamp.changed_ns % 10**9 else 2
    if 0 <= (age_s := time.time() - stamp.changed_ns / 1e9) < tick_s:
        time.sleep(tick_s - age_s)


def _read_all(descriptor: int, size_bytes: int) -> str:
    """A CRC is several times faster than a hash, and we guard against mistakes, not forgery."""

    def crc(offset: int) -> bytes:
        return zlib.crc32(os.pread(descriptor, _BLOCK_BYTES, offset)).to_bytes(4)

    with ThreadPoolExecutor(_THREADS) as threads:
        blocks = b"".join(threads.map(crc, range(0, size_bytes, _BLOCK_BYTES)))
    return blake2b(blocks, digest_size=8).hexdigest()

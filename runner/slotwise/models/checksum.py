"""A checksum of all of a file. That of a large one is kept on disk until the file changes."""

import os
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

from slotwise.models.cache import cache_root, locked, replacing

_BLOCK_BYTES = 4 << 20
_THREADS = 8
_KEPT_FROM_BYTES = 32 << 20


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


def checksum(descriptor: int) -> str:
    stamp = Stamp.of(status := os.fstat(descriptor))
    if stamp.size_bytes < _KEPT_FROM_BYTES:
        return _read_all(descriptor, stamp.size_bytes)
    path = cache_root() / "checksums" / f"{status.st_dev}-{stamp.inode}.txt"
    if kept := _recall(path, stamp):
        return kept
    with ExitStack() as stack:
        with suppress(OSError):  # a cache that cannot be written costs only time
            stack.enter_context(locked(path, lambda *_: None))
        if kept := _recall(path, stamp):  # from the process that held the lock
            return kept
        _wait_for_next_tick(stamp)
        found = _read_all(descriptor, stamp.size_bytes)
        with suppress(OSError), replacing(path) as partial:
            partial.write_text(f"{tuple(stamp)}\n{found}")
        return found


def _recall(path: Path, stamp: Stamp) -> str | None:
    with suppress(OSError, ValueError):
        key, kept = path.read_text().splitlines()
        if key == str(tuple(stamp)):
            return kept
    return None


def _wait_for_next_tick(stamp: Stamp) -> None:
    """Two writes within one tick of the file system's clock leave the same stamp."""
    tick_s = 0.02 if stamp.changed_ns % 10**9 else 2
    if 0 <= (age_s := time.time() - stamp.changed_ns / 1e9) < tick_s:
        time.sleep(tick_s - age_s)


def _read_all(descriptor: int, size_bytes: int) -> str:
    """It guards against slips, not forgery, and a CRC is several times faster than a hash."""

    def crc(offset: int) -> bytes:
        return zlib.crc32(os.pread(descriptor, _BLOCK_BYTES, offset)).to_bytes(4)

    with ThreadPoolExecutor(_THREADS) as threads:
        blocks = b"".join(threads.map(crc, range(0, size_bytes, _BLOCK_BYTES)))
    return blake2b(blocks, digest_size=8).hexdigest()

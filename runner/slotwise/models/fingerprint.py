"""Knows a model by its content, wherever the file lies, and notices when that content changes."""

import os
from collections.abc import Iterable
from contextlib import closing, suppress
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

from slotwise.models.header import read_shard
from slotwise.models.shards import shard_paths
from slotwise_protocol.errors import ErrorCode, SlotwiseError

_HEAD_BYTES = 16 << 20  # the metadata, with the vocabulary and the chat template
_SAMPLE_BYTES = 16 << 10
_SAMPLES = 1024
_TENSOR_SAMPLE_BYTES = 4 << 10


class Stamp(NamedTuple):
    """What the file system says of a file. While it stays the same, so does the content."""

    inode: int
    size_bytes: int
    written_ns: int
    # Unlike `written_ns`, it cannot be set back. But a rename, a link or chmod moves it too.
    changed_ns: int


def stamps(files: Iterable[Path | int]) -> tuple[Stamp, ...]:
    return tuple(
        Stamp(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files)
    )


def fingerprint(path: Path) -> str:
    with closing(ModelFiles(path)) as files:
        return files.fingerprint


class ModelFiles:
    """A model's files, held open, so that they stay the same ones if their names move."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptors: list[int] = []
        # The descriptor and the offset of each tensor's middle.
        self._middles: list[tuple[int, int]] = []
        try:
            for shard in shard_paths(path):
                self._descriptors.append(descriptor := os.open(shard, os.O_RDONLY))
                with suppress(SlotwiseError):  # a file that is no model still has a fingerprint
                    tensors = read_shard(shard).tensors
                    self._middles += ((descriptor, t.offset + t.size_bytes // 2) for t in tensors)
            self._stamps = stamps(self._descriptors)
            self.fingerprint = self._sample()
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
                f"{self._path.name} was replaced, and is no longer the model that was asked for. "
                "Put that one back, or start slotwise again to use the new one",
            )

    def check_in_place(self) -> None:
        """That whoever has opened the files by name since has got these."""
        if [s.inode for s in stamps(shard_paths(self._path))] != [s.inode for s in self._stamps]:
            raise self._changed()

    def check_unwritten(self) -> None:
        """That all that has been read from the files so far was this model. Takes microseconds."""
        if (now := stamps(self._descriptors)) != self._stamps:
            written = any(
                (old.size_bytes, old.written_ns) != (new.size_bytes, new.written_ns)
                for old, new in zip(self._stamps, now, strict=True)
            )
            if written or self._sample() != self.fingerprint:
                raise self._changed()
            self._stamps = now

    def _changed(self) -> SlotwiseError:
        return SlotwiseError(ErrorCode.RUNNER_DIED, f"{self._path.name} changed under its runner")

    def _sample(self) -> str:
        """Reading all the weights can take minutes. Journals and batches store the result."""
        return self._sample_evenly() + self._sample_tensors()

    def _sample_tensors(self) -> str:
        """A fine-tune may have changed only small ones, which even samples would step over."""
        digest = blake2b(digest_size=8)
        for descriptor, offset in self._middles:
            digest.update(os.pread(descriptor, _TENSOR_SAMPLE_BYTES, offset))
        return digest.hexdigest()

    def _sample_evenly(self) -> str:
        digest = blake2b(digest_size=16)
        for descriptor in self._descriptors:
            size = os.fstat(descriptor).st_size
            digest.update(size.to_bytes(8))
            digest.update(os.pread(descriptor, _HEAD_BYTES, 0))
            for offset in range(_HEAD_BYTES, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                digest.update(os.pread(descriptor, _SAMPLE_BYTES, offset))
        return digest.hexdigest()

"""Knows a model by its content, wherever the file lies, and notices when that content changes."""

import os
from collections.abc import Iterable
from contextlib import closing
from hashlib import blake2b
from pathlib import Path

from slotwise.models.checksum import Stamp, checksum
from slotwise.models.shards import shard_paths
from slotwise_protocol.errors import ErrorCode, SlotwiseError

_HEAD_BYTES = 16 << 20  # the metadata, with the vocabulary and the chat template
_SAMPLE_BYTES = 16 << 10
_SAMPLES = 1024


def stamps(files: Iterable[Path | int]) -> tuple[Stamp, ...]:
    return tuple(map(Stamp.of, map(os.stat, files)))


def fingerprint(path: Path) -> str:
    with closing(ModelFiles(path)) as files:
        return files.fingerprint


class ModelFiles:
    """A model's files, held open, so that they stay the same ones if their names move."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptors: list[int] = []
        try:
            for shard in shard_paths(path):
                self._descriptors.append(os.open(shard, os.O_RDONLY))
            self._stamps = stamps(self._descriptors)
            # Journals and batches store this. Those of 0.1.0 hold only the first part.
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
            if written or not self._is_intact():
                raise self._changed()
            self._stamps = now

    def _changed(self) -> SlotwiseError:
        return SlotwiseError(ErrorCode.RUNNER_DIED, f"{self._path.name} changed under its runner")

    def _is_intact(self) -> bool:
        # Removing a file moves its stamp. Nobody can open it now, so spare the steps a full read.
        if not any(os.fstat(descriptor).st_nlink for descriptor in self._descriptors):
            return self.fingerprint.startswith(self._sample())
        return self.fingerprint.endswith(self._checksum())

    def _checksum(self) -> str:
        shards = "".join(map(checksum, self._descriptors))
        return blake2b(shards.encode(), digest_size=8).hexdigest()

    def _sample(self) -> str:
        digest = blake2b(digest_size=16)
        for descriptor in self._descriptors:
            size = os.fstat(descriptor).st_size
            digest.update(size.to_bytes(8))
            digest.update(os.pread(descriptor, _HEAD_BYTES, 0))
            for offset in range(_HEAD_BYTES, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                digest.update(os.pread(descriptor, _SAMPLE_BYTES, offset))
        return digest.hexdigest()

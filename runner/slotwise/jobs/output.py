"""The JSONL output. It is always a prefix of the journal's lines, which is all its state."""

import fcntl
import os
from pathlib import Path

from slotwise.jobs.journal import Journal
from slotwise.jobs.rows import refusal

_OTHER_FORMATS = {".csv", ".tsv", ".xlsx", ".parquet", ".gz", ".zst"}


class Output:
    """Holds the file's lock. Until `clear` or `extend`, opening and closing leave no trace."""

    def __init__(self, path: Path) -> None:
        if path == Path("-") or (path.exists() and not path.is_file()):
            raise refusal(f"the output must be a regular file, and {path} is not")
        if path.suffix.lower() in _OTHER_FORMATS:
            raise refusal(f"the output is JSONL, not {path.suffix}: name it {path.stem}.jsonl")
        self.path = path
        self._target = Path(os.path.realpath(path))
        self.journal_path = Path(f"{self._target}.journal")
        self._provisional = not path.exists()
        self._rows = self._offset = 0
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._descriptor)
            raise refusal(f"another run is writing {path}") from None

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def follows(self, journal: Journal) -> bool:
        """Whether the file holds nothing but the journal's rows. The last may be torn."""
        for lines in journal.lines_after(0):
            found = os.pread(self._descriptor, len(lines), self._offset)
            if found != lines:
                # A power cut can leave zeros where the last writes should be.
                return lines.startswith(found.rstrip(b"\0")) and self._only_zeros(len(lines))
            self._rows += 1
            self._offset += len(lines)
        return self._offset == self.size

    def extend(self, journal: Journal) -> None:
        self._provisional = False
        for lines in journal.lines_after(self._rows):
            written = 0
            try:
                while written < len(lines):
                    written += os.pwrite(self._descriptor, lines[written:], self._offset + written)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(self.path)) from None
            self._rows += 1
            self._offset += written

    def clear(self) -> None:
        self._provisional = False
        os.ftruncate(self._descriptor, 0)
        os.fsync(self._descriptor)

    def close(self) -> None:
        if self._provisional:
            self._target.unlink(missing_ok=True)
        os.close(self._descriptor)

    def _only_zeros(self, skip: int) -> bool:
        offsets = range(self._offset + skip, self.size, 1 << 20)
        return not any(os.pread(self._descriptor, 1 << 20, at).strip(b"\0") for at in offsets)

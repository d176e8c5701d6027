"""The JSONL output. It is always a prefix of the journal's lines, which is all its state."""

import fcntl
import os
from pathlib import Path

from slotwise.jobs.journal import Journal
from slotwise.jobs.rows import refusal


class Output:
    """Holds the file's lock. Until `clear` or `extend`, opening and closing leave no trace."""

    def __init__(self, path: Path, lines_path: Path | None = None) -> None:
        self.path = path
        self.lines_path = lines_path or path
        self.journal_path = Path(f"{os.path.realpath(path)}.journal")
        self._provisional = not self.lines_path.exists()
        self._rows = self._offset = 0
        self._descriptor = os.open(self.lines_path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._descriptor)
            raise refusal(f"another run is writing {path}") from None

    @property
    def files(self) -> list[Path]:
        """All that a run may replace, but for the journal."""
        return [self.lines_path]

    def follows(self, journal: Journal) -> bool:
        """Whether the file holds only the journal's rows. `extend` starts at the first torn one."""
        offset, size = 0, os.fstat(self._descriptor).st_size
        for lines in journal.lines_after(0):
            if offset >= size:
                break
            found = os.pread(self._descriptor, len(lines), offset)
            if found == lines and offset == self._offset:
                self._rows += 1
                self._offset += len(lines)
            # A power cut leaves zeros for any page that had not reached the disk.
            elif found != lines and any(
                a not in (0, b) for a, b in zip(found, lines, strict=False)
            ):
                return False
            offset += len(lines)
        return offset >= size

    def extend(self, journal: Journal) -> None:
        self._provisional = False
        for lines in journal.lines_after(self._rows):
            written = 0
            try:
                while written < len(lines):
                    written += os.pwrite(self._descriptor, lines[written:], self._offset + written)
            except OSError as error:
                os.ftruncate(self._descriptor, self._offset)  # readers get whole lines
                raise OSError(error.errno, error.strerror, str(self.lines_path)) from None
            self._rows += 1
            self._offset += written

    def settle(self, journal: Journal) -> None:
        """Brings in the rows that were replaced, and puts the file on the disk."""
        if position := journal.first_replaced():
            # The old lines must be off the disk before the journal forgets them.
            if position <= self._rows:
                self._rows, self._offset = position - 1, journal.bytes_before(position)
            self._cut()
            journal.replace()
        self.extend(journal)
        os.fsync(self._descriptor)

    def publish(self, journal: Journal) -> None:
        """Called once every row is in. Lines need nothing more."""

    def clear(self) -> None:
        self._provisional = False
        self._cut()

    def close(self) -> None:
        if self._provisional:
            self.lines_path.resolve().unlink(missing_ok=True)
        os.close(self._descriptor)

    def _cut(self) -> None:
        os.ftruncate(self._descriptor, self._offset)
        os.fsync(self._descriptor)

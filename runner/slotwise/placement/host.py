"""The cores and memory that this process may use, container limits included."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")
# The last count of `oom_kills` that could be read.
_known_kills: dict[Path, int] = {}


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores. libllama's threads spin while they wait, so one too many is very slow."""
    cores: int = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _control_groups(root, "cpu"):
        quota = _read_words(group / "cpu.max") or (
            _read_words(group / "cpu.cfs_quota_us") + _read_words(group / "cpu.cfs_period_us")
        )
        if quota and quota[0].isdigit():
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def free_memory_bytes(root: Path = _ROOT) -> int:
    """Counts the page cache as free, and so also weights that are mapped from their file."""
    free: int = psutil.virtual_memory().available
    for group in _control_groups(root, "memory"):
        limit = _read_words(group / "memory.max") or _read_words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _read_words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            free = min(free, int(limit[0]) - int(stat.get("anon", stat.get("total_rss", 0))))
    return free


def oom_kills(root: Path = _ROOT) -> int:
    """Processes that the kernel has killed for memory: in this cgroup, or else on the machine."""
    # Heartbeats call this, and must outlive a moment with no file descriptor to spare.
    with suppress(OSError):
        _known_kills[root] = _read_oom_kills(root)
    return _known_kills.get(root, 0)


def _read_oom_kills(root: Path) -> int:
    own = list(_control_groups(root, "memory", above=False))
    counts = [group / name for group in own for name in ("memory.events", "memory.oom_control")]
    for words in map(_read_words, [*counts, root / "proc/vmstat"]):
        if "oom_kill" in words:
            return int(words[words.index("oom_kill") + 1])
    return 0


def _control_groups(root: Path, controller: str, above: bool = True) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1 or 2."""
    for line in _read_words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / controllers
            yield from (mount / part for part in (group, *(group.parents if above else ())))


def _read_words(path: Path) -> list[str]:
    return path.read_text().split() if path.is_file() else []

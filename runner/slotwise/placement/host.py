"""The cores and memory that this process may use, container limits included."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")
# A core with less than this share of the best one's capacity is an efficiency core.
_EFFICIENCY_SHARE = 0.6
# The last count of `oom_kills` that could be read.
_known_kills: dict[Path, int] = {}


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores, bar efficiency cores. libllama's threads all wait for the slowest."""
    if sys.platform == "darwin":
        cores = _mac_performance_cores()
    else:
        cores = _performance_cores(root, os.sched_getaffinity(0))
    for group in _control_groups(root, "cpu"):
        quota = _read_words(group / "cpu.max") or (
            _read_words(group / "cpu.cfs_quota_us") + _read_words(group / "cpu.cfs_period_us")
        )
        if quota and quota[0].isdigit():
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def cpu_flags(root: Path = _ROOT) -> set[str]:
    """The words in Linux's description of the CPU, which name its instruction sets."""
    return set(_read_words(root / "proc/cpuinfo"))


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


def _performance_cores(root: Path, allowed: set[int]) -> int:
    def read(cpu: int, name: str) -> str:
        return "".join(_read_words(root / f"sys/devices/system/cpu/cpu{cpu}" / name))

    # Intel lists its efficiency cores, as in "16-23". Arm gives each core a capacity.
    listed = "".join(_read_words(root / "sys/devices/cpu_atom/cpus"))
    spans = [span.split("-") for span in listed.split(",") if span]
    slow = {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
    capacities = {cpu: int(read(cpu, "cpu_capacity") or 0) for cpu in allowed}
    least = _EFFICIENCY_SHARE * max(capacities.values())
    slow |= {cpu for cpu in allowed if capacities[cpu] < least}
    # The threads of one core name the same siblings.
    siblings = (
        read(cpu, "topology/thread_siblings_list") or cpu for cpu in allowed - slow or allowed
    )
    return len(set(siblings))


def _mac_performance_cores() -> int:
    count = ctypes.c_int(psutil.cpu_count(logical=False) or 1)
    size = ctypes.c_size_t(ctypes.sizeof(count))
    # A Mac with one kind of core may not know the name, and then leaves the count as it is.
    name = b"hw.perflevel0.physicalcpu"
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, None)
    return count.value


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

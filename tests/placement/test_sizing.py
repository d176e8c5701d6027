import pytest

from slotwise.placement import host
from slotwise.placement.sizing import CPU_CELLS, Footprint, choose_sizes
from slotwise.settings import Settings
from slotwise_protocol.errors import SlotwiseError

GIB = 1 << 30
LLAMA_8B = Footprint(cell_bytes=128 << 10, slot_bytes=0)


@pytest.mark.parametrize(("free_gib", "cells"), [(100, CPU_CELLS), (2, 7936), (-3, 256)])
def test_the_pool_is_the_cap_or_half_of_what_is_left(free_gib, cells):
    assert choose_sizes(Settings(), LLAMA_8B, 4, free_gib * GIB).cells == cells


def test_a_window_over_the_cap_raises_the_cap():
    assert choose_sizes(Settings(ctx=100_000), LLAMA_8B, 4, 100 * GIB).cells == 100_096


def test_recurrent_state_limits_the_slots():
    sizes = choose_sizes(Settings(), Footprint(32 << 10, 50 << 20), 4, 8 * GIB)
    assert (sizes.slots, sizes.cells) == (40, CPU_CELLS)


def test_a_pool_that_cannot_fit_is_refused_with_the_numbers():
    with pytest.raises(SlotwiseError, match=r"needs 12,512 MiB.*leave 8,192 MiB"):
        choose_sizes(Settings(kv_tokens=100_000), LLAMA_8B, 4, 8 * GIB)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app\n",
            "sys/fs/cgroup/pod/app/memory.max": "max\n",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
            "sys/fs/cgroup/pod/memory.max": "5000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 3000\n",
            "sys/fs/cgroup/pod/cpu.max": "150000 100000\n",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/1\n1:cpu,cpuacct:/docker/1\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/memory.stat": "total_rss 1000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        },
    ],
)
def test_container_limits_count(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.free_memory_bytes(tmp_path) == 4000
    assert host.usable_cores(tmp_path) == 1

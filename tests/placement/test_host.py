import resource

import pytest

from slotwise.placement import host


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app\n",
            "sys/fs/cgroup/pod/app/memory.max": "max\n",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
            "sys/fs/cgroup/pod/app/memory.events": "oom 9\noom_kill 3\n",
            "sys/fs/cgroup/pod/memory.max": "5000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 3000\n",
            "sys/fs/cgroup/pod/cpu.max": "150000 100000\n",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/1\n1:cpu,cpuacct:/docker/1\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
            "proc/vmstat": "pgfault 7\noom_kill 3\n",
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
    assert host.oom_kills(tmp_path) == 3

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        kills_with_no_file_to_spare = host.oom_kills(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert kills_with_no_file_to_spare == 3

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


@pytest.mark.parametrize(
    ("allowed", "cores"), [(range(8), 2), ((0, 1), 1), ((0, 2, 7), 2), ((4, 5, 6), 3)]
)
@pytest.mark.parametrize("maker", ["Intel", "Arm"])
def test_efficiency_cores_are_used_only_if_there_are_no_others(
    tmp_path, monkeypatch, maker, allowed, cores
):
    files = {"cpu_atom/cpus": "4-6,7\n"} if maker == "Intel" else {}
    for cpu, siblings in enumerate(["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"]):
        files[f"system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
        if maker == "Arm":
            files[f"system/cpu/cpu{cpu}/cpu_capacity"] = ["1024", "870", "414", "414"][cpu // 2]
    for name, text in files.items():
        (path := tmp_path / "sys/devices" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.setattr(host.sys, "platform", "linux")
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert host.usable_cores(tmp_path) == cores

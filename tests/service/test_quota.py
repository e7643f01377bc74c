import types

import psutil
import pytest

from fuseline_service import quota


@pytest.fixture(autouse=True)
def large_host(monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(48)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=2**40))


def lay_out(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 48),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "max 100000"}, 4),
        (
            "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 48),
    ],
)
def test_cores_follow_the_tightest_quota(tmp_path, membership, files, cores):
    assert quota.cores(lay_out(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "files", "size"),
    [
        ("0::/", {"memory.max": "max"}, 2**40),
        ("0::/box", {"box/memory.max": "1073741824"}, 2**30),
        ("4:memory:/docker/1", {"memory/memory.limit_in_bytes": "2147483648"}, 2**31),
    ],
)
def test_memory_follows_the_tightest_limit(tmp_path, membership, files, size):
    assert quota.memory_bytes(lay_out(tmp_path, membership, files)) == size


def test_without_control_groups_the_host_counts(tmp_path):
    assert (quota.cores(tmp_path), quota.memory_bytes(tmp_path)) == (48, 2**40)

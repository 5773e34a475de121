import subprocess
import sys

import pytest

from agentsched.host import cores, memory


def tree(root, cgroup, files):
    for name, text in {
        "proc/self/cgroup": cgroup,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("cgroup", "files", "usable"),
    [
        ("0::/", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        (
            "3:cpu,cpuacct:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "200000", "cpu,cpuacct/a/cpu.cfs_period_us": "50000"},
            4,
        ),
        (
            "3:cpu:/docker/not-mounted",
            {"cpu/cpu.cfs_quota_us": "500000", "cpu/cpu.cfs_period_us": "100000"},
            5,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_quotas_limit_the_cores(tmp_path, monkeypatch, cgroup, files, usable):
    monkeypatch.setattr(cores, "allowed_cpus", lambda: list(range(16)))
    assert cores.usable_cores(tree(tmp_path, cgroup, files)) == usable


@pytest.mark.skipif(sys.platform != "linux", reason="affinity masks are Linux's")
def test_affinity_limits_the_cores():
    code = "from agentsched.host.cores import *; pin(allowed_cpus()[:1]); print(usable_cores())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1\n"


def test_a_memory_limit_counts_cached_files_as_free(tmp_path):
    files = {
        "a/memory.max": "1000",
        "a/memory.current": "900",
        "a/memory.stat": "anon 500\ninactive_file 400",
    }
    assert memory.available_bytes(tree(tmp_path, "0::/a/b", files)) == 500

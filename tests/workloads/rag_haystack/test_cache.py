import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentsched.workloads.rag_haystack.cache import MAX_IDLE_S, open_entry


class Builder:
    def __init__(self, takes_s=0.0):
        self.calls = 0
        self.takes_s = takes_s

    def __call__(self, folder):
        self.calls += 1
        time.sleep(self.takes_s)
        (folder / "data").write_bytes(b"sound")


def entries(root):
    return sorted(path.name for path in root.iterdir() if path.is_dir())


def test_runs_at_once_build_once(tmp_path):
    build = Builder(takes_s=0.1)
    with ThreadPoolExecutor(4) as pool:
        opened = list(pool.map(lambda _: open_entry(tmp_path, "slot", "key", build), range(4)))
    assert build.calls == 1
    assert [(entry.folder / "data").read_bytes() for entry in opened] == [b"sound"] * 4


@pytest.mark.parametrize("name", ["data", "manifest.json"])
@pytest.mark.parametrize("content", [None, b"", b"s0und"])
def test_damage_causes_a_rebuild(tmp_path, name, content):
    build = Builder()
    path = open_entry(tmp_path, "slot", "key", build).folder / name
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    assert (open_entry(tmp_path, "slot", "key", build).folder / "data").read_bytes() == b"sound"
    assert build.calls == 2


def test_an_interrupted_or_killed_build_leaves_nothing(tmp_path):
    def interrupted(folder):
        (folder / "data").write_bytes(b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        open_entry(tmp_path, "slot", "key", interrupted)
    assert entries(tmp_path) == []
    (tmp_path / "slot.building").mkdir()
    open_entry(tmp_path, "slot", "key", Builder())
    assert entries(tmp_path) == ["slot.key"]


def test_a_stale_entry_goes_once_nobody_reads_it(tmp_path):
    reader = Builder()
    open_entry(tmp_path, "slot", "old", Builder()).keep_for(reader)
    open_entry(tmp_path, "slot", "new", Builder())
    assert entries(tmp_path) == ["slot.new", "slot.old"]
    del reader
    open_entry(tmp_path, "slot", "new", Builder())
    assert entries(tmp_path) == ["slot.new"]


def test_other_slots_go_only_when_long_unused(tmp_path):
    open_entry(tmp_path, "recent", "key", Builder())
    idle = open_entry(tmp_path, "idle", "key", Builder()).folder
    os.utime(idle, (0, time.time() - MAX_IDLE_S - 1))
    open_entry(tmp_path, "slot", "key", Builder())
    assert entries(tmp_path) == ["recent.key", "slot.key"]

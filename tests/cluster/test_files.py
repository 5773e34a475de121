"""What is sent to a node, and how it is kept there, with no Ray in between."""

import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import agentsched as ags
from agentsched.runtime.nodes import manifest, mirror
from agentsched.runtime.nodes.agent import CHUNK_BYTES, Agent
from agentsched.runtime.nodes.node import _loads


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(folder)
    yield folder
    for name in [name for name in sys.modules if name.startswith("zz_")]:
        del sys.modules[name]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    importlib.invalidate_caches()


def needed(project, tool):
    return [entry for entry in manifest.manifest([tool]).entries if Path(entry.path).is_relative_to(project)]


def send(agent, entries):
    root, missing = agent.lacks(entries, "/no such folder")
    for load in _loads(missing):
        agent.take(load)
    return root, missing


def test_imports_are_followed_and_other_files_stay(project):
    sent = {
        "zz_main.py": "import zz_package\ndef work(x):\n    import zz_lazy.part",
        "zz_package/__init__.py": "def f():\n    from zz_deep import g",
        "zz_package/prompts/one.txt": "",
        "zz_package/broken.py": "def (",
        "zz_lazy/part.py": "",
        "zz_deep.py": "",
        "zz_cell.py": "",
    }
    kept = ["zz_unused.py", "notes.txt", "zz_package/.env", "zz_lazy/data.csv"]
    write(project, sent | dict.fromkeys(kept, "") | {"zz_package/huge.bin": bytes(CHUNK_BYTES + 1)})
    importlib.import_module("zz_main")

    def from_a_notebook(x):
        import zz_cell  # noqa: F401

    entries = needed(project, ags.tool(from_a_notebook))
    assert {os.path.relpath(entry.path, project) for entry in entries} == set(sent)
    assert not [entry for entry in manifest.manifest([]).entries if "site-packages" in entry.path]


def test_a_copy_is_exact_whatever_its_size_and_links_are_followed(project, monkeypatch):
    sizes = (0, 1, CHUNK_BYTES, CHUNK_BYTES + 1)
    files = {f"model/{size}": os.urandom(size) for size in sizes} | {"blob": b"weights"}
    write(project, files)
    (project / "model/linked").symlink_to("../blob")
    (project / "model/loop").symlink_to(".")
    (project / "model/dangling").symlink_to("nothing")
    (project / "model/1").chmod(0o755)
    entries = needed(project, ags.tool(abs, files="model"))
    monkeypatch.setattr("agentsched.runtime.nodes.agent.matches", lambda entry, path: False)  # Another disk.
    root, missing = send(agent := Agent(), entries)
    assert missing == entries and send(agent, entries) == (root, [])

    assert ags.local_path(project / "model") == project / "model"
    monkeypatch.setenv(mirror.VARIABLE, root)
    copy = ags.local_path(project / "model")
    assert copy.is_relative_to(root) and ags.local_path(project / "blob") == project / "blob"
    expected = {str(size): files[f"model/{size}"] for size in sizes} | {"linked": b"weights"}
    assert {path.name: path.read_bytes() for path in copy.iterdir()} == expected
    assert os.access(copy / "1", os.X_OK) and not os.access(copy / "0", os.X_OK)
    assert agent.close() is None and not os.listdir(tempfile.gettempdir())


def test_a_shared_file_system_is_used_in_place(project):
    write(project, {"large": bytes(CHUNK_BYTES + 1), "small": "x"})
    entries = needed(project, ags.tool(abs, files=["large", "small"]))
    assert Agent().lacks(entries, str(project)) == (None, [])
    root, missing = send(agent := Agent(), entries)
    assert [Path(entry.path).name for entry in missing] == ["small"]
    assert os.readlink(f"{root}{project}/large") == str(project / "large")
    assert agent.close() is None and (project / "large").exists()


def test_a_file_that_changes_on_the_way_is_not_taken(project):
    write(project, {"data": "old"})
    entries = needed(project, ags.tool(abs, files=["data"]))
    write(project, {"data": "newer"})
    with pytest.raises(OSError, match="changed while"):
        list(_loads(entries))


def test_the_next_run_clears_a_killed_runs_copies_but_not_a_living_ones(project):
    program = """
import os, sys
from agentsched.runtime.nodes import manifest, mirror
(copies := mirror.Mirror()).write(manifest.Entry("/a/b", 1, 5, 0o100644), 0, b"x")
print(copies.root, flush=True)
input()
"""
    env = os.environ | {"TMPDIR": tempfile.gettempdir()}
    with subprocess.Popen([sys.executable, "-c", program], env=env, stdin=-1, stdout=-1, text=True) as other:
        copy = Path(other.stdout.readline().strip(), "a/b")
        mirror.Mirror().close()
        assert copy.read_text() == "x"
        other.kill()
    mirror.Mirror().close()
    assert not os.listdir(tempfile.gettempdir())


def test_a_missing_file_is_named_on_one_machine_too(cluster, tmp_path):
    with pytest.raises(ags.InputError, match=r"gone\.txt, one of the files of abs"):
        ags.run(ags.tool(abs, files=[tmp_path / "gone.txt"]), [1])
    with pytest.raises(ags.InputError, match="must be a list of paths"):
        ags.tool(abs, files=[3])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"address": "auto"}, "HOST:PORT"),
        ({"address": "ray://127.0.0.1:10001"}, "HOST:PORT"),
        ({"address": "127.0.0.1:1", "speculate": True}, "speculate works on one machine"),
        ({"address": "127.0.0.1:1", "prefill": "cpu"}, "prefill works on one machine"),
        ({"address": "127.0.0.1:1", "dvfs": "phase"}, "dvfs works on one machine"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(options, cause):
    with pytest.raises(ags.InputError, match=cause):
        ags.Runtime(**options)

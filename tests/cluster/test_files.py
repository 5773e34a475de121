"""What is sent to a node, and how it is kept there, with no Ray in between."""

import importlib
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import agentsched as ags
from agentsched.host.processes import process_marks, process_monitor
from agentsched.runtime.nodes import manifest, mirror
from agentsched.runtime.nodes.node_agent import CHUNK_BYTES, NodeAgent
from agentsched.runtime.nodes.remote_node import _loads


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


def sent_with(project, module):
    importlib.import_module(module)
    return {os.path.relpath(entry.path, project) for entry in needed(project, ags.tool(abs))}


def send(agent, entries):
    root, missing = agent.lacks(1, entries, "/no such folder")
    for load in _loads(missing):
        agent.take(1, load)
    return root, missing


def test_imports_are_followed_and_other_files_stay(project):
    sent = {
        "zz_main.py": "import zz_package\ndef work(x):\n    import zz_lazy.part",
        "zz_package/__init__.py": "def f():\n    from zz_deep import g",
        "zz_package/prompts/one.txt": "",
        "zz_package/broken.py": "def (",
        "zz_package/huge.bin": bytes(CHUNK_BYTES + 1),
        "zz_lazy/part.py": "",
        "zz_lazy/data.csv": "",
        "zz_deep.py": "",
        "zz_cell.py": "",
    }
    kept = ["zz_unused.py", "notes.txt", "zz_package/.git/config", "zz_package/.DS_Store"]
    write(project, sent | dict.fromkeys(kept, ""))
    importlib.import_module("zz_main")

    def from_a_notebook(x):
        import zz_cell  # noqa: F401

    entries = needed(project, ags.tool(from_a_notebook))
    assert {os.path.relpath(entry.path, project) for entry in entries} == set(sent)
    assert not [entry for entry in manifest.manifest([]).entries if "site-packages" in entry.path]


def test_a_relative_import_does_not_bring_a_namesake(project):
    sent = {"zz_package/__init__.py": "from .zz_keys import KEY", "zz_package/zz_keys.py": "KEY = 1"}
    write(project, sent | {"zz_keys.py": ""})
    assert sent_with(project, "zz_package") == set(sent)


def test_a_namespace_package_goes_whole_but_a_folder_of_data_with_a_modules_name_stays(project):
    sent = ["zz_src/loose.py", "zz_src/deep/er.py", "zz_src/app/__init__.py", "zz_src/app/prompt.txt"]
    sent += ["zz_src/data.csv", "zz_src/my prompts/1.txt"]
    kept = ["zz_src/env/pyvenv.cfg", "zz_src/env/python3.11/os.py", "zz_logs/1.txt"]
    write(project, dict.fromkeys(sent + kept, "") | {"zz_src/loose.py": "def unused(): import zz_logs"})
    (project / "zz_src/loop").symlink_to(".")
    (project / "zz_src/dangling.py").symlink_to("nothing")
    assert sent_with(project, "zz_src.loose") == set(sent)


def test_a_library_that_pip_put_outside_site_packages_goes_with_all_its_files(project):
    sent = {
        "zz_lib/__init__.py": "",
        "zz_lib/weights": bytes(CHUNK_BYTES + 1),
        "zz_lib.libs/libblas.so.3": "",
        "zz_lib/.dylibs/libomp": "",
        "zz_lib-1.dist-info/METADATA": "",
    }
    record = "zz_lib-1.dist-info/RECORD"
    sent[record] = "".join(f"{name},,\n" for name in (*sent, record, "../../bin/zz", "zz_lib/gone.py"))
    write(project, sent | {"zz_other.py": "", "zz_other-1.dist-info/RECORD": "zz_other.py,,\n"})
    assert sent_with(project, "zz_lib") == set(sent)


def test_a_hidden_file_or_a_pipe_that_a_node_lacks_is_refused(project):
    write(project, {"zz_package/__init__.py": "", "zz_package/.env": "", "zz_package/.data/table": ""})
    importlib.import_module("zz_package")
    os.mkfifo(project / "pipe")

    def check(*files):
        found = manifest.manifest([ags.tool(abs, files=files)])
        found.check_sendable([entry for entry in found.entries if Path(entry.path).is_relative_to(project)])

    with pytest.raises(ags.InputError, match=r"zz_package/\.env is hidden.*files="):
        check("zz_package/.data")
    with pytest.raises(ags.InputError, match=r"pipe is not a regular file.*on_driver"):
        check("zz_package", "pipe")
    check("zz_package/.data", "zz_package/.env")


def test_a_copy_is_exact_whatever_its_size_and_links_are_followed(project, monkeypatch):
    sizes = (0, 1, CHUNK_BYTES, CHUNK_BYTES + 1)
    files = {f"model/{size}": os.urandom(size) for size in sizes} | {"blob": b"weights"}
    write(project, files)
    (project / "model/linked").symlink_to("../blob")
    (project / "model/loop").symlink_to(".")
    (project / "model/dangling").symlink_to("nothing")
    (project / "model/1").chmod(0o755)
    entries = needed(project, ags.tool(abs, files="model"))
    monkeypatch.setattr(
        "agentsched.runtime.nodes.node_agent.matches", lambda entry, path: False
    )  # Another disk.
    root, missing = send(agent := NodeAgent(), entries)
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
    assert NodeAgent().lacks(1, entries, str(project)) == (None, [])
    root, missing = send(agent := NodeAgent(), entries)
    assert [Path(entry.path).name for entry in missing] == ["small"]
    assert os.readlink(f"{root}{project}/large") == str(project / "large")
    assert agent.close() is None and (project / "large").exists()


def test_a_large_file_that_changes_on_the_way_is_not_taken(project):
    write(project, {"data": bytes(CHUNK_BYTES + 1)})
    entries = needed(project, ags.tool(abs, files=["data"]))
    write(project, {"data": "newer"})
    with pytest.raises(OSError, match="changed while"):
        list(_loads(entries))


def test_a_small_file_that_changes_on_the_way_goes_as_it_is(project):
    write(project, {"data/log": "old", "data/lock": ""})
    entries = needed(project, ags.tool(abs, files=["data"]))
    write(project, {"data/log": "newer"})
    (project / "data/lock").unlink()
    root, _ = send(agent := NodeAgent(), entries)
    assert {path.name: path.read_text() for path in Path(f"{root}{project}/data").iterdir()} == {
        "log": "newer"
    }
    assert agent.close() is None


def test_what_is_late_from_a_transfer_that_was_given_up_is_dropped(project, monkeypatch):
    write(project, {"data": (content := os.urandom(2 * CHUNK_BYTES))})
    entries = needed(project, ags.tool(abs, files=["data"]))
    monkeypatch.setattr("agentsched.runtime.nodes.node_agent.matches", lambda entry, path: False)
    agent, (first, second) = NodeAgent(), _loads(entries)
    agent.lacks(1, entries, "/")
    agent.take(1, first)
    root, _ = agent.lacks(2, entries, "/")
    agent.take(1, second)
    assert agent.lacks(1, entries, "/") == (None, [])
    assert not os.path.exists(f"{root}{project}/data")
    agent.take(2, first)
    agent.take(2, second)
    assert Path(f"{root}{project}/data").read_bytes() == content
    assert agent.close() is None
    agent.take(2, first)
    agent.lacks(3, entries, "/")
    assert not os.listdir(tempfile.gettempdir())


def test_a_file_that_does_not_fit_gives_its_room_back(project):
    copies, limits = mirror.Mirror(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            copies.write(manifest.FileEntry("/a", 2 << 20, 5, 0o100644), 0, bytes(2 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sum(path.stat().st_size for path in Path(copies.root).parent.iterdir()) == 0
    assert copies.close() is None


def test_the_next_run_clears_a_killed_runs_copies_but_not_a_living_ones(project):
    program = """
import os, sys
from agentsched.host.processes import process_monitor, process_marks
from agentsched.runtime.nodes import manifest, mirror
(copies := mirror.Mirror()).write(manifest.FileEntry("/a/b", 1, 5, 0o100644), 0, b"x")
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


def test_a_tool_that_travels_by_value_can_name_the_package(cluster):
    assert ags.run(ags.tool(lambda path: str(ags.local_path(path))), ["/a"]).outputs == ["/a"]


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
    ],
)
def test_bad_options_are_refused_before_anything_starts(options, cause):
    with pytest.raises(ags.InputError, match=cause):
        ags.Runtime(**options)


def test_an_agent_that_ends_kills_only_what_has_its_own_marks():
    agent = NodeAgent()
    with subprocess.Popen(["sleep", "60"]) as its, subprocess.Popen(["sleep", "60"]) as drivers:
        process_marks.set_mark(agent.facts().marks[0], its.pid)
        process_marks.set_mark(process_monitor.new_mark(), drivers.pid)
        agent.close()
        assert (its.wait(), drivers.poll()) == (-9, None)
        drivers.kill()

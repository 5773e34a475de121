"""A user's program whose tool leaves processes behind, and the means to see what is left of it."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from agentsched.host.processes import trees

PROGRAM = '''
import os, pathlib, subprocess, sys, time
import agentsched as ags

HERE = pathlib.Path(__file__).parent


def leave_strays(name):
    """A child, one with its own session, and a daemon with no environment. All ignore SIGTERM."""
    deaf = "trap '' TERM; "
    pids = [
        os.getpid(),
        *(subprocess.Popen(["sh", "-c", deaf + "exec sleep 99"], start_new_session=n).pid for n in (0, 1)),
        int(subprocess.check_output(deaf + "env -i setsid sleep 99 >/dev/null 2>&1 & echo $!", shell=True)),
    ]
    if name == "fork":
        if not (pid := os.fork()):
            os.setsid()
            time.sleep(99)
            os._exit(0)
        pids.append(pid)
    (HERE / f"{name}.new").write_text(" ".join(map(str, pids)))
    (HERE / f"{name}.new").rename(HERE / f"{name}.pids")


def misbehave(name):
    with open(HERE / "calls", "a") as calls:
        print(name, file=calls)
    if name in ("hang", "crash", "fork", "linger") and not (HERE / "mended").exists():
        leave_strays(name)
        if name == "hang":
            time.sleep(99)
        if name != "linger":
            os._exit(1)
    return name.upper()


work = ags.tool(misbehave)


async def agent(name):
    return await work(name)


if __name__ == "__main__":
    ags.run(agent, sys.argv[1:], concurrency=1, out=HERE / "out")
'''


class Project:
    def __init__(self, folder):
        self.folder, self.out, self.file = folder, folder / "out", folder / "unruly.py"
        self.file.write_text(PROGRAM)
        spec = importlib.util.spec_from_file_location("unruly", self.file)
        sys.modules["unruly"] = self.module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)
        self.seen = []

    def start(self, *words):
        """Returns once its tool hangs, having noted all its processes and Ray's folder."""
        process = psutil.Popen(
            [sys.executable, *words], cwd=self.folder, stderr=subprocess.PIPE, text=True, process_group=0
        )
        self.seen.append(process)
        self.until(lambda: process.poll() is not None or (self.folder / "hang.pids").exists(), 120)
        assert process.poll() is None, process.stderr.read()
        self.seen += [*trees.family(process), *self.strays("hang")]
        flags = [word for each in trees.family(process) for word in each.cmdline()]
        (self.ray_folder,) = {word.partition("=")[2] for word in flags if word.startswith("--temp_dir=")}
        return process

    def strays(self, name):
        """The worker that was called with this name, and what it started: those that still run."""
        found = []
        for pid in map(int, (self.folder / f"{name}.pids").read_text().split()):
            try:
                found.append(psutil.Process(pid))
            except psutil.NoSuchProcess:
                continue
        self.seen += found
        return list(filter(trees.alive, found))

    def left(self):
        return list(filter(trees.alive, self.seen))

    def calls(self):
        return (self.folder / "calls").read_text().split()

    def statuses(self):
        rows = map(json.loads, (self.out / "auto/requests.jsonl").read_text().splitlines())
        return [row["status"] for row in sorted(rows, key=lambda row: row["id"])]

    def mend(self):
        (self.folder / "mended").touch()
        (self.folder / "calls").unlink()

    @staticmethod
    def until(condition, limit_s=20):
        deadline_s = time.monotonic() + limit_s
        while not condition():
            assert time.monotonic() < deadline_s
            time.sleep(0.02)


@pytest.fixture
def project(tmp_path, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    made = Project(tmp_path)
    yield made
    del sys.modules["unruly"]
    trees.kill_all(made.seen)


@pytest.fixture
def ctrl_c(terminal_signals):
    """Sends this process a real SIGINT."""
    return lambda: os.kill(os.getpid(), signal.SIGINT)

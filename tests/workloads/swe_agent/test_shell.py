import fcntl
import os
import pickle
import resource
import shlex
import signal
import socket
import subprocess
import sys
import time
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentsched.workloads.swe_agent import sandbox
from agentsched.workloads.swe_agent.clipping import Clipped
from agentsched.workloads.swe_agent.shell import Ended, Shell

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")

# Every process inherits the lock, so it is free exactly when the last of them has gone.
STRAYS = """
exec 9> lock; flock 9; trap '' TERM HUP
sleep 60 &
setsid sleep 60 > /dev/null 2>&1 &
(setsid bash -c 'sleep 60 & touch ready' > /dev/null 2>&1 &)
until [ -e ready ]; do sleep 0.01; done
"""
BURN = 'python3 -S -c \'import time\nwhile time.process_time() < 0.2: pass\nopen("burnt", "w")\n{}\''


@pytest.fixture(params=["bare", "sandboxed"])
def shell(request):
    return Shell(request.getfixturevalue("bwrap") if request.param == "sandboxed" else None, timeout_s=20)


def strays_live(scratch):
    assert (scratch.project / "ready").exists()
    with open(scratch.project / "lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def eventually(condition):
    deadline_s = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


def test_output_and_exit_code_come_back_and_input_is_closed(shell, scratch):
    assert shell.run(scratch, "cat; echo a; echo b >&2; yes | head -1; exit 3") == Ended(3, "a\nb\ny\n")
    assert shell.run(scratch, r"printf '\xff'; kill -9 $$") == Ended(137, "\ufffd")


@linux
@pytest.mark.parametrize(
    ("ending", "timeout_s", "exit_code"), [("", 20, 0), ("sleep 60", 1, None)], ids=["end", "time-out"]
)
def test_nothing_outlives_a_command(shell, scratch, ending, timeout_s, exit_code):
    ended = replace(shell, timeout_s=timeout_s).run(scratch, f"{STRAYS}echo so far\n{ending}")
    assert ended == Ended(exit_code, "so far\n")
    assert not strays_live(scratch)


@linux
def test_nothing_outlives_a_command_that_kills_its_parent(shell, scratch):
    assert shell.run(scratch, f"{STRAYS}kill -9 $PPID").exit_code is not None
    assert not strays_live(scratch)


@linux
def test_nothing_outlives_the_worker(shell, scratch):
    code = "import pickle, sys; shell, *call = pickle.load(sys.stdin.buffer); shell.run(*call)"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, process_group=0) as worker:
        pickle.dump((shell, scratch, f"{STRAYS}sleep 60"), worker.stdin)
        worker.stdin.close()
        eventually((scratch.project / "ready").exists)
        assert strays_live(scratch)
        os.killpg(worker.pid, signal.SIGKILL)
    eventually(lambda: not strays_live(scratch))


@linux
@pytest.mark.parametrize(
    "command",
    [BURN.format(""), f"(setsid {BURN.format('time.sleep(60)')} &); until [ -e burnt ]; do sleep 0.05; done"],
    ids=["foreground", "killed orphan"],
)
def test_the_caller_is_charged_the_cpu_time(shell, scratch, command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert shell.run(scratch, command).exit_code == 0
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime >= 0.2


def test_a_flood_keeps_its_head_and_tail_in_little_memory(shell, scratch):
    tracemalloc.start()
    ended = replace(shell, output_bytes=8).run(scratch, "echo top; head -c 30000000 /dev/zero; echo end")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ended == Ended(0, "top\n\n[30000000 bytes cut]\nend\n")
    assert peak_bytes < 2_000_000


@given(st.lists(st.text("abc", max_size=9)), st.integers(1, 12))
def test_clipping_does_not_depend_on_the_pieces(pieces, limit):
    clipped, whole = Clipped(limit), "".join(pieces)
    for piece in pieces:
        clipped.add(piece.encode())
    cut, half = len(whole) - limit, limit // 2
    assert clipped.text() == (
        f"{whole[:half]}\n[{cut} bytes cut]\n{whole[half + cut :]}" if cut > 0 else whole
    )


def test_only_listed_variables_pass(shell, scratch, monkeypatch):
    monkeypatch.setenv("HARMLESS_LOOKING", "canary-value")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    output = replace(shell, output_bytes=10**6).run(scratch, "env; cat /proc/$PPID/environ").output
    assert "OMP_NUM_THREADS=3" in output and "canary-value" not in output


def test_the_sandbox_has_no_network(bwrap, scratch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = f"echo hello > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        assert Shell().run(scratch, command).exit_code == 0
        assert "refused" in Shell(bwrap).run(scratch, command).output


def test_the_sandbox_hides_our_files_and_processes(bwrap, scratch, tmp_path):
    for canary in (tmp_path / "canary", scratch.original / "canary"):
        canary.write_text("canary-text")
        command = f"cat {canary}; echo changed > {canary}"
        assert "canary-text" not in Shell(bwrap).run(scratch, command).output
        assert "canary-text" in Shell().run(scratch, command).output
    assert Shell(bwrap).run(scratch, f"test -e {shlex.quote(__file__)}").exit_code == 1
    assert Shell(bwrap).run(scratch, "echo $PPID").output == "1\n"


def test_only_the_scratch_folder_is_writable(bwrap, scratch):
    folders = f". $TMPDIR / /scratch /usr/bin /dev {sys.prefix}/lib {sys.base_prefix}/lib"
    command = f"for each in {folders}; do test -w $each && echo $each; done; touch made; mktemp > /dev/null"
    assert Shell(bwrap).run(scratch, command) == Ended(0, f".\n{sandbox.TMP}\n")
    assert (scratch.project / "made").exists() and len(list(scratch.tmp.iterdir())) == 1


def test_a_venv_that_is_the_home_folder_works_and_stays_private(bwrap, scratch, tmp_path, monkeypatch):
    home = tmp_path / "home"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    (home / "canary").write_text("canary-text")
    (next(home.glob("lib/*/site-packages")) / "installed.py").write_text("print('imported')")
    monkeypatch.setattr(sys, "prefix", str(home))
    monkeypatch.setattr(sys, "executable", str(home / "bin" / "python3"))
    output = Shell(bwrap).run(scratch, f"python3 -c 'import installed'; cat {home}/canary").output
    assert "imported" in output and "canary-text" not in output

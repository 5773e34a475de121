import os
import pty
import signal
import sys

import psutil
import pytest

from agentsched.cli.main import main

EXEC = [sys.executable, "-m", "agentsched", "exec"]


@pytest.fixture
def execute(daemon, start):
    def execute(*words, **options):
        return start([*EXEC, *words], {"PATH": os.environ["PATH"], "AGENTSCHED_URL": daemon.url}, **options)

    return execute


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_command_has_our_streams_descriptors_and_status(daemon, execute):
    reader, writer = os.pipe()
    script = f"cat; echo $$ >&2; echo extra >&{writer}; exit 9"
    child = execute("--session", "s", "--", "bash", "-c", script, pass_fds=[writer])
    os.close(writer)
    out, err = child.communicate("in")
    (lease,) = daemon.ended(1)
    with open(reader) as extra:
        assert (out, err, extra.read(), child.returncode) == ("in", f"{lease['pid']}\n", "extra\n", 9)
    assert lease["command"] == ["bash", "-c", script]
    assert (lease["session"], lease["max_wait_s"], lease["status"]) == ("s", 10, 9)


@pytest.mark.parametrize(
    "command",
    [["env"], ["grep", "^Sig[BI]", "/proc/self/status"], ["ls", "/proc/self/fd"], ["echo", "--", "-h"]],
)
def test_the_command_starts_as_it_would_without_us(daemon, execute, start, command):
    direct = start(command, {"PATH": os.environ["PATH"], "AGENTSCHED_URL": daemon.url})
    assert execute("--", *command).communicate() == direct.communicate()


def test_a_reader_sees_the_command_close_its_output(execute):
    child = execute("--", "sh", "-c", "exec >&-; read x")
    assert child.stdout.read() == ""
    assert child.poll() is None


@pytest.mark.parametrize(("name", "status"), [("absent", 127), ("", 127), ("./data", 126), ("./script", 6)])
def test_a_command_that_cannot_start_exits_as_in_a_shell(execute, tmp_path, name, status):
    (tmp_path / "data").touch()
    (tmp_path / "script").write_text("exit 6")
    (tmp_path / "script").chmod(0o755)
    child = execute("--", name)
    assert (f"agentsched: {name}: " in child.communicate()[1]) == (status != 6)
    assert child.returncode == status


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGPIPE, signal.SIGINT])
def test_death_by_a_signal_is_passed_on(daemon, execute, number, terminal_signals):
    child = execute("--", "sh", "-c", f"kill -{number:d} $$")
    assert (child.communicate(), child.returncode) == (("", ""), -number)
    assert daemon.ended(1)[0]["status"] == -number


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_signals_reach_the_command(execute, number, terminal_signals):
    child = execute("--", "sh", "-c", f"trap 'exit 42' {number:d}; echo; while :; do sleep 0.02; done")
    child.stdout.readline()
    child.send_signal(number)
    assert child.wait() == 42


def test_stopping_and_continuing_reach_the_command(daemon, execute):
    child = execute("--", "sh", "-c", "echo $$; exec cat", process_group=0)
    both = [psutil.Process(child.pid), psutil.Process(int(child.stdout.readline()))]
    child.send_signal(signal.SIGTSTP)
    daemon.until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in both))
    child.send_signal(signal.SIGCONT)
    assert (child.communicate("a"), child.returncode) == (("a", ""), 0)


def test_sigkill_ends_the_command_and_its_lease(daemon, execute):
    child = execute("--", "sh", "-c", "echo $$; exec sleep 90")
    pid = int(child.stdout.readline())
    child.kill()
    assert daemon.until(lambda: is_dead(pid))
    daemon.ended(1)


def test_a_timeout_ends_orphans_that_left_the_session_and_ignore_sigterm(daemon, execute):
    script = """(setsid sh -c 'trap "" TERM; echo $$; exec sleep 90' &); echo $$; sleep 90"""
    child = execute("--timeout", "1", "--", "sh", "-c", script)
    pids = child.communicate()[0].split()
    assert (child.returncode, [is_dead(int(pid)) for pid in pids]) == (124, [True, True])
    assert daemon.ended(1)[0]["status"] == 124


def test_a_timeout_spares_the_process_that_reads_the_output(daemon, start):
    script = 'exec "$@" > >(cat; echo end)'
    child = start(["bash", "-c", script, "-", *EXEC, "--timeout=0.1", "--", "sleep", "90"], daemon.env())
    assert child.communicate() == ("end\n", "")


def test_the_wait_is_bounded_and_outside_the_timeout(daemon, execute):
    daemon.cores(0)
    child = execute("--max-wait", "2.5", "--timeout", "2", "--", "echo", "a")
    assert (child.communicate(), child.returncode) == (("a\n", ""), 0)


def test_ctrl_c_while_waiting_runs_nothing(daemon, execute, terminal_signals):
    daemon.cores(0)
    child = execute("--", "echo", "a")
    daemon.until(lambda: daemon.leases)
    child.send_signal(signal.SIGINT)
    assert (child.communicate(), child.returncode) == (("", ""), -signal.SIGINT)


@pytest.mark.parametrize("fault", ["gone", "hang"])
def test_the_command_runs_without_a_daemon(daemon, execute, fault):
    daemon.mode = fault
    if fault == "gone":
        daemon.stop()
    out, err = execute("--max-wait", "0", "--", "echo", "a").communicate()
    assert (out, err.count("\n")) == ("a\n", 1)


def test_the_command_reads_the_terminal_and_gets_ctrl_c_once(daemon, start, terminal_signals):
    code = """if True:
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [2])
        print("read", open("/dev/tty").readline().upper(), flush=True)
        signal.sigwait([2])
        sys.exit(3 if signal.sigtimedwait([2], 0.3) is None else 4)
        """
    master, slave = pty.openpty()
    argv = ["setsid", "--ctty", *EXEC, "--timeout", "60", "--", sys.executable, "-c", code]
    child = start(argv, daemon.env(), stdin=slave)
    os.write(master, b"typed\n")
    assert child.stdout.readline() == "read TYPED\n"
    os.write(master, b"\x03")
    assert child.wait() == 3
    os.close(master)
    os.close(slave)


def test_it_imports_nothing_heavy(daemon, start):
    argv = [sys.executable, "-X", "importtime", *EXEC[1:], "--", "true"]
    lines = start(argv, daemon.env()).communicate()[1].splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "agentsched.shim.wrapper" in loaded
    assert not loaded & {"agentsched.core", "json", "socket", "subprocess", "shutil", "importlib.metadata"}


@pytest.mark.parametrize(
    ("words", "named"),
    [([], "command"), (["--timeout", "nan", "x"], "--timeout"), (["--max-wait=-1", "x"], "--max-wait")],
)
def test_bad_arguments_are_named(capsys, words, named):
    assert main(["exec", *words]) == 2
    assert named in capsys.readouterr().err

import os
import signal

import pytest


def test_a_command_keeps_its_streams_and_status_and_is_reported(daemon, program):
    child = program(
        r"""
        done = subprocess.run("cat; echo $$ $X >&2; exit 3", shell=True, input=b"in", capture_output=True,
                              env={"X": "x", "AGENTSCHED_SESSION": "its own"})
        print(done.stdout.decode(), done.stderr.decode().strip(), done.returncode)
        """,
        AGENTSCHED_SESSION="the client's",
    )
    out, err = child.communicate()
    (lease,) = daemon.ended(1)
    assert (out, err) == (f"in {lease['pid']} x 3\n", "")
    assert lease["head"].startswith(b"POST /token/s3cret/agentsched/command HTTP/1.1\r\n")
    assert lease["command"] == "cat; echo $$ $X >&2; exit 3"
    assert (lease["status"], lease["session"], lease["max_wait_s"]) == (3, "its own", None)
    assert (lease["client_pid"], lease["thread"]) == (child.pid, child.pid)
    assert lease["pid_namespace"] == os.stat("/proc/self/ns/pid").st_ino


def test_every_way_to_spawn_and_reap_reports_status_and_cpu(daemon, program):
    child = program(r"""
        import pathlib
        class Mine(subprocess.Popen): pass
        burn = "import time\nwhile time.process_time() < 0.11: pass"
        subprocess.run([sys.executable, "-S", "-c", burn], timeout=60)
        polled = Mine([pathlib.Path("false"), b"\xff", "\xe9"])
        while polled.poll() is None: pass
        assert os.popen("kill -9 $$").close()
        assert subprocess.check_output(iter(["echo", "a"])) == b"a\n"
        """)
    assert child.communicate() == ("", "")
    leases = daemon.ended(4)
    assert [lease["status"] for lease in leases] == [0, 1, -9, 0]
    assert leases[0]["cpu_s"] >= 0.1
    assert leases[1]["command"] == ["false", "?", "\xe9"]


def test_a_failed_spawn_raises_as_usual_and_frees_the_lease(daemon, program):
    child = program("""
        for args in (["no-such-program"], 5, [None]):
            try: subprocess.Popen(args)
            except Exception as error: print(type(error).__name__)
        input()
        """)
    assert "pid" not in daemon.ended(1)[0]
    assert child.communicate("\n") == ("FileNotFoundError\nTypeError\nTypeError\n", "")


def test_a_subclass_that_spawns_nothing_frees_the_lease(daemon, program):
    program("""
        class DryRun(subprocess.Popen):
            def _execute_child(self, *args): pass
        kept = DryRun("true")
        input()
        """)
    assert "pid" not in daemon.ended(1)[0]


def test_the_wait_comes_before_the_spawn_and_ctrl_c_ends_it(daemon, program, tmp_path, terminal_signals):
    daemon.cores(0)
    child = program("""
        try: subprocess.run(["touch", "ran"])
        except KeyboardInterrupt: print(input())
        """)
    daemon.until(lambda: daemon.leases)
    child.send_signal(signal.SIGINT)
    daemon.ended(1)
    assert child.communicate("interrupted\n") == ("interrupted\n", "")
    assert not (tmp_path / "ran").exists()


def test_threads_share_one_core(daemon, program):
    daemon.cores(1)
    child = program("""
        from concurrent.futures import ThreadPoolExecutor
        def run(n): return subprocess.call(f"mkdir lock && rmdir lock && exit {n}", shell=True)
        assert list(ThreadPoolExecutor(16).map(run, range(48))) == list(range(48))
        """)
    assert child.communicate() == ("", "")
    assert all(lease["command"].endswith(f" {lease['status']}") for lease in daemon.ended(48))


def test_a_pipeline_runs_on_one_core_in_either_order(daemon, program):
    daemon.cores(1)
    child = program("""
        from subprocess import PIPE, Popen
        with Popen(["yes"], stdout=PIPE) as first:
            subprocess.run(["head", "-1"], stdin=first.stdout)
        with Popen(["head", "-1"], stdin=PIPE) as last:
            subprocess.run(["yes"], stdout=last.stdin)
        with Popen(["true"], stdout=sys.stdout):
            subprocess.run(["false"], stdout=sys.stdout)
        """)
    daemon.until(lambda: len(daemon.leases) == 6)
    daemon.free.release()
    assert child.communicate() == ("y\ny\n", "")
    assert [lease["max_wait_s"] for lease in daemon.ended(6)] == [None, 0, None, 0, None, None]


def test_the_socket_is_inherited_by_neither_exec_nor_fork(daemon, program):
    child = program("""
        held = subprocess.Popen(["cat"])
        listing = subprocess.check_output("ls -l /proc/$$/fd", shell=True, close_fds=False, text=True)
        assert "socket" not in listing
        if os.fork() == 0:
            os.read(0, 1)
            os._exit(0)
        os.kill(os.getpid(), 9)
        """)
    assert child.wait() == -9
    assert "status" not in daemon.ended(2)[0]


def test_a_nested_command_runs_without_a_warning(daemon, program):
    daemon.mode = "nested"
    assert program("subprocess.run(['echo', 'a'])").communicate() == ("a\n", "")
    assert "pid" not in daemon.ended(1)[0]


@pytest.mark.parametrize("fault", ["gone", "refuse", "drop", "hang"])
def test_commands_run_after_one_warning(daemon, program, fault):
    daemon.mode = fault
    if fault == "gone":
        daemon.stop()
    child = program("""
        sys.modules["_agentsched_shim.lease"].FIRST_ANSWER_S = 0.5
        for n in "abc": subprocess.run(["echo", n])
        """)
    out, err = child.communicate()
    assert out == "a\nb\nc\n"
    assert err.count("\n") == 1 and "unscheduled" in err and "s3cret" not in err
    if fault == "hang":
        assert len(daemon.until(lambda: daemon.leases)) == 1


@pytest.mark.parametrize("fault", ["refuse", "hang"])
def test_a_daemon_that_comes_back_is_used_again(daemon, program, fault):
    daemon.mode = fault
    child = program("""
        lease = sys.modules["_agentsched_shim.lease"]
        lease.FIRST_ANSWER_S = 0.5
        subprocess.run(["echo", "a"])
        lease.FIRST_ANSWER_S = 30
        input()
        subprocess.run(["false"])
        """)
    child.stdout.readline()
    daemon.until(lambda: daemon.leases)
    daemon.mode = "grant"
    daemon.ended(1)
    child.communicate("\n")
    assert daemon.ended(2)[1]["status"] == 1


@pytest.mark.parametrize("fault", ["drop", "drop-after-grant"])
def test_no_sigpipe_comes_from_the_socket_or_the_warning(daemon, program, fault):
    daemon.mode = fault
    child = program("""
        import signal
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        reader, writer = os.pipe()
        os.dup2(writer, 2), os.close(reader)
        sys.exit(subprocess.call("sleep 0.1; exit 7", shell=True))
        """)
    assert child.wait() == 7


@pytest.mark.parametrize("command", ["true", "cat"])
def test_leases_do_not_use_up_the_file_descriptors(daemon, program, command):
    child = program(f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        children = [subprocess.Popen("{command}") for _ in range(100)]
        print("started")
        print(sum(child.wait() for child in children))
        """)
    assert child.stdout.readline() == "started\n"
    assert child.communicate()[0] == "0\n"

import sys

import pytest


def test_a_subprocess_takes_one_lease_while_the_loop_runs(daemon, program):
    daemon.cores(0)
    child = program("""
        import asyncio
        async def main():
            waiting = asyncio.ensure_future(asyncio.create_subprocess_shell("echo a; exit 4", stdout=-1))
            print(await asyncio.to_thread(input), waiting.done())
            process = await waiting
            print(await process.communicate(), process.returncode)
            await (await asyncio.create_subprocess_exec("true", "x")).wait()
        asyncio.run(main())
        """)
    daemon.until(lambda: daemon.leases)
    print("alive", file=child.stdin, flush=True)
    assert child.stdout.readline() == "alive False\n"
    daemon.free.release()
    assert child.communicate() == ("(b'a\\n', None) 4\n", "")
    first, second = daemon.ended(2)
    assert (first["command"], first["status"], first["max_wait_s"]) == ("echo a; exit 4", 4, None)
    assert second["command"] == ["true", "x"] and second["cpu_s"] > 0


def test_a_cancelled_wait_spawns_nothing_and_hangs_up(daemon, program):
    daemon.cores(0)
    child = program("""
        import asyncio
        async def main():
            waiting = asyncio.ensure_future(asyncio.create_subprocess_exec("echo", "ran"))
            await asyncio.to_thread(input)
            waiting.cancel()
            await asyncio.to_thread(input)
            print(waiting.cancelled())
        asyncio.run(main())
        """)
    daemon.until(lambda: daemon.leases)
    print(file=child.stdin, flush=True)
    assert "pid" not in daemon.ended(1)[0]
    assert child.communicate("\n") == ("True\n", "")


def test_a_wait_inside_a_timeout_or_on_the_loop_is_bounded(daemon, program):
    child = program("""
        import asyncio
        async def run(): await (await asyncio.create_subprocess_exec("true")).wait()
        async def main():
            another = asyncio.ensure_future(asyncio.wait_for(asyncio.sleep(900), 800))
            await asyncio.wait_for(run(), 36)
            await asyncio.wait_for(run(), 600)
            await run()
            subprocess.run(["true"])
        asyncio.run(main())
        """)
    assert child.communicate() == ("", "")
    short, *rest = (lease["max_wait_s"] for lease in daemon.ended(4))
    assert 0 < short <= 9 and rest == [10, None, 0.1]


def test_a_wait_inside_an_anyio_deadline_is_bounded(daemon, start):
    pytest.importorskip("anyio")
    code = """if True:
        import anyio
        async def main():
            with anyio.fail_after(600):
                async with anyio.create_task_group() as group:
                    group.start_soon(anyio.run_process, ["true"])
            await anyio.run_process("true")
        anyio.run(main)
        """
    assert start([sys.executable, "-c", code], daemon.env()).communicate() == ("", "")
    assert [(lease["max_wait_s"], lease["status"]) for lease in daemon.ended(2)] == [(10, 0), (None, 0)]


def test_subprocesses_run_after_one_warning_when_the_daemon_is_gone(daemon, program):
    daemon.stop()
    out, err = program("""
        import asyncio
        async def run(): await (await asyncio.create_subprocess_exec("echo", "a")).wait()
        async def main(): await asyncio.gather(run(), run())
        asyncio.run(main())
        """).communicate()
    assert (out, err.count("\n")) == ("a\na\n", 1)

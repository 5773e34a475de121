"""CPU prefills as the scheduler sees them: real workers and real arithmetic, in front of an emulated GPU."""

import asyncio
import json
import select
import socket
import time

import psutil
import pytest

import agentsched as ags
from agentsched.cli.main import main
from agentsched.host.cores import usable_cores
from agentsched.host.processes.trees import mentions

pytestmark = pytest.mark.usefixtures("cluster")

SHORT = "x" * 400
ENDLESS = "x" * 400_000
"""1e13 operations, which is minutes on a core."""


@pytest.fixture
def slow_gpu(tmp_path):
    """It takes 0.2 s for 100 tokens of a model so small that the CPU takes a few milliseconds."""
    path = tmp_path / "slow.toml"
    path.write_text(
        "format = 1\nmax_batch_tokens = 16\nprefix_cache = false\n"
        "[step]\nbase_s = 1e-3\nper_prefill_s = 2e-3\n"
        "[size]\ntoken_flops = 2e6\npair_flops = 2e3\nkv_bytes = 1e3\n"
    )
    return f"emulated:{path}"


@ags.tool
def now_s() -> float:
    return time.monotonic()


async def asks(text):
    return await ags.generate(text, max_tokens=6)


async def calls_a_tool(_):
    return await now_s()


def test_a_job_holds_the_cores_of_the_tools_until_it_has_stopped(slow_gpu):
    async def serve():
        one_core = {"reserve_cores": usable_cores() - 1, "agents": [calls_a_tool]}
        async with ags.Runtime("per-core", llm=slow_gpu, prefill="cpu", **one_core) as runtime:
            job = asyncio.create_task(runtime.submit(asks, ENDLESS))
            tool = asyncio.create_task(runtime.submit(calls_a_tool, None))
            await asyncio.sleep(0.3)
            assert runtime.stats()["tool_threads"] == 1 and not tool.done()
            cancelled_s = time.monotonic()
            job.cancel()
            assert await asyncio.wait_for(tool, 20) > cancelled_s
            assert await runtime.submit(asks, SHORT), "the worker has forgotten the other prompt"
            assert runtime.stats()["tool_threads"] == 0

    asyncio.run(serve())


def test_the_engine_stands_in_for_a_worker_that_dies_until_it_is_replaced(slow_gpu):
    async def agent(kills):
        if kills:
            (worker,) = (
                each for each in psutil.Process().children(True) if mentions(each, "ray::_Prefiller")
            )
            worker.suspend()
            asyncio.get_running_loop().call_later(0.1, worker.kill)  # It has the job by then.
        return await asks(SHORT)

    result = ags.run(agent, [True, False], concurrency=1, llm=slow_gpu, prefill="cpu", prefill_cap=1)
    assert all(result.outputs) and [request.marks for request in result.requests] == [(), ("cpu-prefill",)]
    assert "its process died" in " ".join(result.summary["notes"])


def test_auto_uses_the_cpu_behind_a_queue_and_the_simulator_picks_the_same_call(slow_gpu):
    real = ags.run(asks, [SHORT] * 4, policy="fcfs", llm=slow_gpu, prefill="auto", prefill_cap=1)
    assert [request.marks for request in real.requests] == [(), ("cpu-prefill",), (), ()]
    assert real.requests[1].finished_s < real.requests[2].finished_s
    assert [request.marks for request in ags.simulate(real, policy="fcfs").requests] == [
        request.marks for request in real.requests
    ]


def test_the_flag_reaches_the_run(slow_gpu, tmp_path, capsys):
    flags = ["--llm", slow_gpu, "--prefill", "cpu", "--prefill-cap", "1", "--policy", "fcfs,comb"]
    agent, inputs, out = tmp_path / "brief.py", tmp_path / "inputs.txt", tmp_path / "out"
    agent.write_text(
        "import agentsched as ags\nasync def agent(text): return await ags.generate(text, max_tokens=2)\n"
    )
    inputs.write_text("one\ntwo\n")
    assert main(["run", f"{agent}:agent", "--inputs", str(inputs), *flags, "--out", str(out), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["environment"]["prefill"] == "cpu" and summary["environment"]["prefill_gflops"] > 0
    assert [run["prefill"]["on_cpu"] for run in summary["runs"]] == [2, 2]
    assert ags.simulate(out).summary["marks"] == summary["runs"][0]["marks"] == {"cpu-prefill": 2}


@pytest.mark.parametrize("mode", ["cpu", "auto"])
def test_a_server_is_refused_before_it_is_contacted(mode, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/v1"
        assert main(["run", "chat", "--llm", url, "--prefill", mode]) == 2
        assert "an HTTP server cannot take one" in capsys.readouterr().err
        with pytest.raises(ags.InputError, match="an HTTP server cannot take one"):
            ags.Runtime(llm="emulated", fallback_llm=url, prefill=mode)
        assert not select.select([server], [], [], 0)[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"llm": "emulated", "fallback_llm": "local", "prefill": "cpu"}, "leave out --fallback-llm"),
        ({"prefill": "cpus"}, "Did you mean 'cpu'"),
        ({"prefill_cap": 2}, "no effect without --prefill"),
        ({"prefill": "cpu", "prefill_threads": 10_000}, "more than the"),
        ({"prefill": "cpu", "prefill_cap": 0}, "at least 1"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(options, cause):
    with pytest.raises(ags.InputError, match=cause):
        ags.Runtime(**options)

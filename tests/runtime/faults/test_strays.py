"""What a tool starts ends with its worker, however it hides, and a run ends with its Ray."""

import asyncio
import subprocess

import psutil
import pytest

import agentsched as ags
from agentsched.runtime.ray import daemons

pytestmark = pytest.mark.usefixtures("cluster")


def test_nothing_outlives_its_worker_and_nothing_else_is_touched(project):
    hasty = ags.tool(project.module.misbehave, timeout_s=1.5)

    async def agent(name):
        try:
            outcome = await (hasty if name == "hang" else project.module.work)(name)
        except ags.ToolError as error:
            outcome = str(error)
        return outcome, len(project.strays(name))

    with subprocess.Popen(["sleep", "99"]) as bystander:
        try:
            result = ags.run(agent, ["linger", "hang", "crash", "fork"], policy="fcfs", tools=[hasty])
            assert bystander.poll() is None
        finally:
            bystander.kill()
    linger, hang, crash, fork = result.outputs
    assert linger == ("LINGER", 4) and not project.strays("linger")
    assert "timed out" in hang[0] and "died" in crash[0] and "died" in fork[0]
    assert hang[1] == crash[1] == fork[1] == 0
    assert result.requests[3].finished_s < 50  # The fork, which holds its worker's sockets, sleeps for 99 s.


def test_a_run_stops_when_ray_dies_and_a_service_fails_its_calls(project, monkeypatch):
    async def agent(name):
        if name == "two":
            stand_in.kill()
            await asyncio.sleep(99)

    async def serve():
        async with ags.Runtime() as runtime:
            await runtime.submit(project.module.agent, "three")

    # The other tests need the real one.
    assert set(daemons.vital) == {"raylet", "gcs_server"}
    with psutil.Popen(["sleep", "99"]) as stand_in:
        monkeypatch.setitem(daemons.vital, "raylet", stand_in)
        with pytest.raises(ags.InputError, match="raylet has died"):
            ags.run(agent, ["one", "two"], concurrency=1, out=project.out)
    assert project.statuses() == ["completed", "cancelled"]
    with pytest.raises(ags.ToolError, match="raylet has died"):
        asyncio.run(serve())

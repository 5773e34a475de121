import asyncio
import os
import signal
from pathlib import Path

import psutil
import pytest

import agentsched as ags
from agentsched.runtime.ray import upkeep


@pytest.mark.usefixtures("cluster")
def test_a_dead_workers_logs_go_and_a_live_ones_stay(monkeypatch):
    pid = ags.tool(lambda _: os.getpid())

    def logs_of(worker):
        return [file for file in logs.rglob("*") if file.stem.replace("_", "-").endswith(f"-{worker}")]

    async def main():
        async with ags.Runtime("per-core", tools=[pid], max_workers=1) as runtime:
            os.kill(dead := await runtime.submit(pid, None), signal.SIGKILL)
            while psutil.pid_exists(dead):
                await asyncio.sleep(0.01)
            live = await runtime.submit(pid, None)
            monkeypatch.setattr(upkeep, "time", type("Later", (), {"time": lambda: 1e12}))
            upkeep.sweep(logs)
            return logs_of(dead), logs_of(live)

    words = (word for child in psutil.Process().children() for word in child.cmdline())
    logs = Path(next(word for word in words if word.startswith("--log_dir=")).partition("=")[2])
    dead, live = asyncio.run(main())
    assert not dead and len(live) >= 3


def test_a_large_log_is_emptied(tmp_path):
    for name, size in {"raylet.out": 33 << 20, "gcs_server.out": 100}.items():
        with open(tmp_path / name, "wb") as file:
            file.truncate(size)
    upkeep.sweep(tmp_path)
    assert {file.name: file.stat().st_size for file in tmp_path.iterdir()} == {
        "raylet.out": 0,
        "gcs_server.out": 100,
    }

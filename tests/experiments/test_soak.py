"""A short soak. Python's own count of its blocks shows a leak long before the resident memory would."""

import asyncio
import json
import os

import pytest

from agentsched.cli.main import main
from agentsched.experiments.benchmarks import _faults, soak
from agentsched.metrics.live import Live

pytestmark = pytest.mark.usefixtures("cluster")


def blocks_a_request(report):
    first, *_, last = report["looks"][soak.SETTLED - 1 :]
    return report["growth"]["python_blocks"] / (last["requests"] - first["requests"])


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    """The latest latencies are kept on purpose, and have to fill their window before growth counts."""
    monkeypatch.setattr("agentsched.metrics.live.RECENT", 10)


def test_every_fault_ends_as_it_should_and_nothing_grows():
    report = asyncio.run(soak.soak("auto", 3000, kill_every=750, unique_names=False))
    assert report["sent"].keys() == _faults.CASES.keys() and not report["wrong_endings"]
    assert report["counts"].pop("offered") == sum(report["counts"].values()) == 3000
    assert report["grew"] == []
    assert blocks_a_request(report) < 0.75, report["looks"]


def test_it_sees_a_leak_and_says_so(monkeypatch):
    kept, files = [], []

    def leak(_, record):
        kept.append(record)
        if record.id % 8 == 0:
            files.append(os.open(os.devnull, os.O_RDONLY))

    monkeypatch.setattr(Live, "add_request", leak)
    try:
        report = asyncio.run(soak.soak("per-core", 300, kill_every=1000, unique_names=False))
    finally:
        for file in files:
            os.close(file)
    assert "driver_fds" in report["grew"] and blocks_a_request(report) > 3
    assert "Driver fds" in soak.render({"faults": report, "overload": None}).splitlines()[-1]


def test_throughput_is_measured_for_the_core_and_the_driver(capsys):
    assert main(["bench", "throughput", "--rounds", "1", "--calls", "20", "--nodes", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [(row["policy"], row["nodes"]) for row in report["core"]][-2:] == [("per-core", 2), ("auto", 2)]
    core_s = max(row["cpu_s"] for row in report["core"] if not row["nodes"])
    assert all(0 < row["loop_cpu_s"] < row["process_cpu_s"] for row in report["driver"].values())
    assert 0 < core_s < report["driver"]["auto"]["process_cpu_s"]

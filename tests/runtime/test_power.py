"""Energy and DVFS in real runs. The clock and the counters are those of a fake tree."""

import asyncio
import json
import signal
import subprocess
import sys
import threading
import time

import pytest

import agentsched as ags
from agentsched.cli.main import main
from agentsched.features.power.runtime import energy_meter, throttle
from agentsched.host.cores import usable_cores


@ags.tool
def read_khz(path):
    end_s = time.process_time() + 0.05
    while time.process_time() < end_s:
        pass
    return int(path.read_text())


async def watcher(path):
    """The cap while a tool runs, while only the LLM does, and in a tool again."""
    first = await read_khz(path)
    talk = asyncio.ensure_future(ags.generate("Talk.", max_tokens=40))
    await asyncio.sleep(0.2)
    between = int(path.read_text())
    await talk
    return first, between, await read_khz(path)


@pytest.mark.usefixtures("cluster")
def test_phase_lowers_the_real_cap_while_only_the_gpu_works(fake_host):
    result = ags.run(watcher, [fake_host.cap()], llm="emulated", max_workers=1, dvfs="phase", dvfs_write=True)
    assert result.outputs == [(3_000_000, 1_500_000, 3_000_000)]
    assert fake_host.khz() == 3_000_000 and not throttle.journal_path(fake_host.root).exists()
    run = result.summary
    assert run["dvfs"]["applied"] and set(run["dvfs"]["clock_s"]) == {"0.5", "1"}
    assert sum(run["dvfs"]["clock_s"].values()) == pytest.approx(run["makespan_s"], rel=0.1)
    assert run["energy"]["basis"] == {"cpu": "modelled", "gpu": "modelled"}
    idle_j = run["energy_j"]["cpu"] - run["energy"]["dynamic_j"]["cpu"]
    assert 0.8 < idle_j / (140 / 72 * usable_cores() * run["makespan_s"]) < 0.99
    assert run["energy_j"]["gpu"] == pytest.approx(
        run["makespan_s"] * (142 + 450 * run["utilization"]["gpu"])
    )


@pytest.mark.usefixtures("cluster")
def test_without_the_opt_in_nothing_is_written_and_it_says_so_first(fake_host, caplog):
    async def agent(look):
        await asyncio.sleep(0.1)
        return look()

    def look():
        return fake_host.khz(), "is a dry run" in caplog.text

    result = ags.run(agent, [look], dvfs="phase", power={"core_idle_w": 10})
    assert result.outputs == [(3_000_000, True)]
    run = result.summary
    assert not run["dvfs"]["applied"] and run["dvfs"]["mean_clock"] < 1
    assert run["energy_j"] == {"cpu": pytest.approx(10 * usable_cores() * run["makespan_s"]), "gpu": None}


@pytest.mark.usefixtures("cluster")
def test_a_service_outlives_its_governor(fake_host, tmp_path):
    class Brittle:
        def choose(self, activity):
            return 0.65 / (not activity.latencies_s)

    async def serve():
        async with ags.Runtime(dvfs=Brittle(), dvfs_write=True, out=tmp_path / "out") as runtime:

            async def look(_):
                return fake_host.khz(), runtime.stats()["cpu_clock"]

            return [await runtime.submit(look, None) for _ in range(2)]

    assert asyncio.run(serve()) == [(2_100_000, 0.7), (3_000_000, 1.0)]
    (run,) = json.loads((tmp_path / "out/summary.json").read_text())["runs"]
    assert any("DVFS stopped" in note and "ZeroDivisionError" in note for note in run["notes"])


@pytest.mark.usefixtures("cluster")
def test_rapl_takes_the_place_of_the_model(fake_host, monkeypatch):
    monkeypatch.setattr(energy_meter, "IDLE_S", 0.2)
    fake_host.zone("intel-rapl:0", "package-0", 0, range_uj=10**12)
    spent_uj, done = [], threading.Event()

    def tick():  # 1 W while idle.
        began_s = time.monotonic()
        while not done.wait(0.005):
            now_uj = round(1e6 * (time.monotonic() - began_s)) + sum(spent_uj)
            fake_host.write("sys/class/powercap/intel-rapl:0/energy_uj", now_uj)

    async def agent(joules):
        spent_uj.append(joules * 10**6)
        await asyncio.sleep(0.3)

    (ticker := threading.Thread(target=tick)).start()
    try:
        run = ags.run(agent, [100, 300]).summary
    finally:
        done.set()
        ticker.join()
    assert run["energy"]["basis"]["cpu"] == "measured"
    assert run["energy"]["per_request_j"]["cpu"] == pytest.approx(200, rel=0.02)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dvfs": "phase", "dvfs_write": True}, "no policy for our CPUs"),
        ({"dvfs": "phase", "dvfs_write": "no"}, "True or False"),
        ({"dvfs_write": True}, "no effect without"),
        ({"dvfs": "phse"}, "Did you mean 'phase'"),
        ({"power": {"gpu_idle": 1}}, "Did you mean 'gpu_idle_w'"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(tmp_path, monkeypatch, options, cause):
    monkeypatch.setenv("AGENTSCHED_HOST_ROOT", str(tmp_path))
    with pytest.raises(ags.InputError, match=cause):
        ags.Runtime(**options)


SLEEPER = """
import asyncio, agentsched as ags

async def agent(_):
    await asyncio.sleep(0.2)
    print("asleep", flush=True)
    await asyncio.sleep(600)

ags.run(agent, [0], dvfs="phase", dvfs_write=True)
"""


def test_sigterm_restores_the_clock_of_a_whole_run(fake_host):
    with subprocess.Popen([sys.executable, "-c", SLEEPER], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "asleep\n" and fake_host.khz() == 1_500_000
        finally:
            process.terminate()
    assert (process.returncode, fake_host.khz()) == (-signal.SIGTERM, 3_000_000)


@pytest.mark.usefixtures("cluster")
def test_the_command_undoes_a_crash_and_runs_a_governor_from_a_file(fake_host, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", sys.path[:])
    fake_host.cap().write_text("1500000")
    journal = {"format": 1, "boot": "first boot", "caps_khz": {"policy0": 3_000_000}}
    fake_host.write(throttle.journal_path(fake_host.root), json.dumps(journal))
    (file := tmp_path / "steady_governor.py").write_text("class Steady:\n def choose(self, _): return 0.8")
    words = ["run", "chat", "--llm", "emulated", "--requests", "1", "--policy", "fcfs"]
    assert main([*words, "--dvfs", f"{file}:Steady", "--out", str(tmp_path / "out")]) == 0
    assert fake_host.khz() == 3_000_000
    text = capsys.readouterr().out
    assert "Joules a request (CPU modelled, GPU modelled)" in text
    assert "clock asked for" in text and " 80%\n" in text and "DVFS (Steady) is a dry run" in text

"""RAPL on a fake tree, and NVML through its real binding on a stand-in for the driver's library."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from agentsched.features.power.runtime import energy_meter
from agentsched.host import energy_counters

TWO_GPUS = """
#include <cstdio>
static unsigned long long used_mj[2] = {5000, 7000};
extern "C" {
int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long* handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetName(long gpu, char* text, unsigned size) { snprintf(text, size, "G%ld", gpu); return 0; }
int nvmlDeviceGetUUID(long gpu, char* id, unsigned size) { snprintf(id, size, "GPU-%ldab", gpu); return 0; }
int nvmlDeviceGetTotalEnergyConsumption(long gpu, unsigned long long* mj) {
  *mj = used_mj[gpu - 1] += 1500 * gpu;
  return 0;
}
}
"""
READER = """
import json, os, sys
from agentsched.host import energy_counters
for visible in json.loads(sys.argv[1]):
    os.environ.update({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    try:
        nvml = energy_counters.Nvml()
        print(*nvml.names, nvml.joules())
        nvml.close()
    except energy_counters.CounterUnavailable as error:
        print(error)
"""


def test_rapl_sums_the_packages_alone_and_each_wraps_by_itself(fake_host):
    others = {"intel-rapl:0:0": "core", "intel-rapl:2": "psys", "intel-rapl-mmio:0": "package-0"}

    def set_joules(first, second, rest):
        fake_host.zone("intel-rapl:0", "package-0", first * 10**6, range_uj=100 * 10**6)
        fake_host.zone("intel-rapl:1", "package-1", second * 10**6, range_uj=50 * 10**6)
        for zone, name in others.items():
            fake_host.zone(zone, name, rest * 10**6)

    set_joules(90, 10, 0)
    rapl = energy_counters.Rapl(fake_host.root)
    set_joules(5, 40, 33)
    assert (rapl.names, rapl.joules()) == (["package-0", "package-1"], 15 + 30)
    set_joules(6, 2, 66)
    assert rapl.joules() == 45 + 1 + 12


def test_rapl_says_why_it_cannot_be_read(fake_host):
    with pytest.raises(energy_counters.CounterUnavailable, match="no RAPL"):
        energy_counters.Rapl(fake_host.root)
    fake_host.zone("intel-rapl:0", "package-0", "")
    with pytest.raises(energy_counters.CounterUnavailable, match="holds no number"):
        energy_counters.Rapl(fake_host.root)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="needs Linux and a compiler")
def test_nvml_sums_the_visible_gpus(tmp_path):
    build = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(build, input=TWO_GPUS, text=True, check=True)
    expected = {
        None: "G1 G2 4.5",
        "1": "G2 3.0",
        "GPU-1": "G1 1.5",
        "0,7,1": "G1 1.5",
        "": "NVML sees no GPU",
    }
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    command = [sys.executable, "-c", READER, json.dumps(list(expected))]
    assert subprocess.check_output(command, env=environment, text=True).splitlines() == [*expected.values()]


class Plug:
    """Draws 20 W, on a clock of its own that moves 50 ms at each reading. It updates every 100 ms."""

    names = ("plug",)

    def __init__(self):
        self.readings, self.extra_j = 0, 0.0

    def monotonic(self):
        return self.readings * 0.05

    def joules(self):
        self.readings += 1
        return self.readings // 2 * 2.0 + self.extra_j

    def close(self):
        self.joules = None


def test_a_meter_tells_idle_power_from_the_rest(monkeypatch):
    monkeypatch.setattr(energy_meter, "time", plug := Plug())
    with closing(energy_meter.EnergyMeter(plug)) as follower:
        follower.measure_idle()
        follower.start()
        plug.readings, plug.extra_j = plug.readings + 199, 70.0
        assert follower.idle_w == pytest.approx(20)
    assert follower.energy(8.0) == (pytest.approx(8 * 20 + 70), pytest.approx(70), "measured")


@pytest.mark.parametrize(("then", "fault"), [(5, "does not move"), ("", "holds no number")])
def test_a_counter_that_sticks_or_fails_gives_no_figure(fake_host, monkeypatch, then, fault):
    monkeypatch.setattr(energy_meter, "IDLE_S", 0.05)
    fake_host.zone("intel-rapl:0", "package-0", 5)
    with closing(energy_meter.EnergyMeter(energy_counters.Rapl(fake_host.root))) as follower:
        fake_host.zone("intel-rapl:0", "package-0", then)
        follower.measure_idle()
        follower.start()
        assert follower.energy(1.0) is None and fault in follower.fault

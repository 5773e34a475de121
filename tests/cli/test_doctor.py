import json

from agentsched.cli.main import main
from agentsched.features.power.runtime import throttle
from agentsched.host import cores


def doctor(capsys, *words):
    assert main(["doctor", *words]) == 0
    return capsys.readouterr().out


def test_it_prints_what_the_host_offers_and_changes_nothing(fake_host, monkeypatch, capsys):
    monkeypatch.setattr(cores, "allowed_cpus", lambda: [0, 1, 2, 3, 8])
    fake_host.policy("policy0", "0 1 2 3 8")
    fake_host.write("sys/fs/cgroup/cpu.max", "250000 100000")
    fake_host.write(
        "proc/cpuinfo", "model name\t: Fast \x1b[2JOne\nflags\t: fpu avx2 fma\n\nflags\t: avx512f"
    )
    caches = [(1, "Data", "48K", "0"), (1, "Instruction", "32K", "0"), (3, "Unified", "30720K", "0-7,16")]
    for index, values in enumerate(caches):
        for file, text in zip(("level", "type", "size", "shared_cpu_list"), values, strict=True):
            fake_host.write(f"sys/devices/system/cpu/cpu0/cache/index{index}/{file}", text)
    fake_host.zone("intel-rapl:0", "package-0", 1)
    fake_host.write(journal := throttle.journal_path(fake_host.root), "{}")

    text = doctor(capsys)
    for fact in (
        "Fast ?[2JOne",
        "2 (CPUs 0-3,8)",
        "2.5 cores",
        "L1d 48 KiB, L3 30 MiB (shared by 9 CPUs)",
        " avx2 fma\n",
        "powersave (intel_pstate), 1.50 to 3.00 GHz",
        "--dvfs-write can set the clock",
        "a run crashed",
        "measured by RAPL: package-0",
    ):
        assert fact in text
    assert journal.exists() and fake_host.khz() == 3_000_000


def test_what_a_bare_host_does_not_say_is_null(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("AGENTSCHED_HOST_ROOT", str(tmp_path))
    report = json.loads(doctor(capsys, "--json"))
    assert (report["format"], report["cpufreq"], report["cores"]["quota"]) == (1, None, None)
    assert report["energy"]["cpu"] == {
        "readable": False,
        "counters": [],
        "reason": "this machine has no RAPL",
    }
    assert "no cpufreq" in doctor(capsys)

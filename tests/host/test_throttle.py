"""Writes to cpufreq, all on a fake tree."""

import errno
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from agentsched import InputError
from agentsched.features.power.runtime import throttle
from agentsched.host.cores import allowed_cpus

HOLDER = """
import sys
from agentsched.features.power.runtime import throttle
from agentsched.host import cores, root
throttle.Throttle(root.host_root(), cores.allowed_cpus()).set(0.5)
print("lowered", flush=True)
exec(sys.stdin.readline())
"""


def take(host, cpus=None):
    return closing(throttle.Throttle(host.root, cpus or allowed_cpus()))


@pytest.fixture
def holder(fake_host, terminal_signals):
    """Another process, which has lowered the clock and then runs the line that it is sent."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", HOLDER], text=True, **pipes) as process:
        assert process.stdout.readline() == "lowered\n" and fake_host.khz() == 1_500_000
        yield process
        process.kill()


def test_it_stays_within_the_limits_that_it_found_and_on_our_cpus(fake_host):
    fake_host.policy("policy8000", "8000-8003", min_khz=800_000, max_khz=2_000_000)
    before = signal.getsignal(signal.SIGHUP)
    with take(fake_host, [*allowed_cpus(), 8002]) as dial:
        assert dial.lowest == 0.4
        for clock, expected in {0.8: (2_400_000, 1_600_000), 0.4: (1_500_000, 800_000)}.items():
            dial.set(clock)
            assert (fake_host.khz(), fake_host.khz("policy8000")) == expected
        assert fake_host.khz("policy9000") == 3_000_000
    dial.set(0.5)
    assert (fake_host.khz(), fake_host.khz("policy8000")) == (3_000_000, 2_000_000)
    assert not throttle.journal_path(fake_host.root).exists()
    assert signal.getsignal(signal.SIGHUP) == before


@pytest.mark.parametrize(("last_line", "status"), [("pass", 0), ("1 / 0", 1)])
def test_the_clock_is_restored_at_exit(fake_host, holder, last_line, status):
    holder.communicate(last_line)
    assert (holder.returncode, fake_host.khz()) == (status, 3_000_000)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_restores_the_clock_and_still_ends_the_process(fake_host, holder, number):
    holder.send_signal(number)
    assert (holder.wait(), fake_host.khz()) == (-number, 3_000_000)


def test_under_nohup_a_hangup_changes_nothing(fake_host):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["nohup", sys.executable, "-c", HOLDER], **pipes) as process:
        assert process.stdout.readline() == "lowered\n"
        process.send_signal(signal.SIGHUP)
        output, _ = process.communicate(f"print(open({str(fake_host.cap())!r}).read().strip())")
    assert (output, process.returncode, fake_host.khz()) == ("1500000\n", 0, 3_000_000)


def test_a_live_run_is_left_alone_and_a_crashed_one_is_undone(fake_host, holder):
    assert not throttle.recover(fake_host.root) and not throttle.abandoned(fake_host.root)
    with pytest.raises(InputError, match="another agentsched run"):
        take(fake_host)
    holder.kill()
    holder.wait()
    assert throttle.abandoned(fake_host.root) and fake_host.khz() == 1_500_000
    assert throttle.recover(fake_host.root) and fake_host.khz() == 3_000_000
    assert not throttle.recover(fake_host.root)


def test_the_next_throttle_does_not_take_a_crashed_runs_cap_for_the_hosts(fake_host, holder):
    holder.kill()
    holder.wait()
    with take(fake_host) as dial:
        assert dial.lowest == 0.5
    assert fake_host.khz() == 3_000_000


def test_a_journal_from_before_a_reboot_is_dropped(fake_host, holder):
    holder.kill()
    holder.wait()
    fake_host.write("proc/sys/kernel/random/boot_id", "second boot")
    assert not throttle.recover(fake_host.root) and fake_host.khz() == 1_500_000
    assert not throttle.journal_path(fake_host.root).exists()


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[]",
        '{"format": 2, "boot": "first boot", "caps_khz": {"policy0": 1}}',
        '{"format": 1, "boot": "first boot", "caps_khz": {"policy0": 1, "../cpu0": 1}}',
        '{"format": 1, "boot": "first boot", "caps_khz": {"policy0": "fast"}}',
    ],
)
def test_a_damaged_journal_changes_nothing_and_is_kept(fake_host, text):
    fake_host.write(journal := throttle.journal_path(fake_host.root), text)
    with pytest.raises(InputError, match="cannot restore the CPU clock from"):
        throttle.recover(fake_host.root)
    assert fake_host.khz() == 3_000_000 and journal.exists()


def test_a_failed_restore_is_left_to_the_next_start(fake_host):
    with pytest.raises(InputError, match="has the old caps"), take(fake_host):
        fake_host.cap().unlink()
        fake_host.cap().mkdir()
    fake_host.cap().rmdir()
    fake_host.cap().write_text("1500000")
    assert throttle.recover(fake_host.root) and fake_host.khz() == 3_000_000


def test_it_says_why_it_cannot_write(fake_host, monkeypatch):
    with pytest.raises(InputError, match="no policy for our CPUs"):
        take(fake_host, [7000])

    def refuse(path, flags):  # A file's mode would not stop root.
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"no permission.*scaling_max_freq"):
        patch.setattr(os, "open", refuse)
        take(fake_host)
    assert not throttle.journal_path(fake_host.root).exists()

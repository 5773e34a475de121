"""Runs one bash command in a scratch folder, within limits of time and output."""

import os
import selectors
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from . import sandbox
from .clipping import Clipped
from .scratch import Scratch

_REAPER = Path(__file__).with_name("reaper.py")
_GRACE_S = 5.0
_PASSED_ON = ("LANG", "LC_ALL", "TZ", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Ended:
    """`exit_code` is None after a time-out. `output` is standard output and error together."""

    exit_code: int | None
    output: str


@dataclass(frozen=True)
class Shell:
    """`bwrap` is the path of bubblewrap, or None to run with the user's own rights."""

    bwrap: str | None = None
    timeout_s: float = 60.0
    output_bytes: int = 4000

    def run(self, scratch: Scratch, command: str) -> Ended:
        """Returns once every process that the command started has gone."""
        if self.bwrap is None:
            wrapper, reaper, tmp = [], str(_REAPER), str(scratch.tmp)
        else:
            wrapper, reaper, tmp = sandbox.wrapper(self.bwrap, scratch, _REAPER), sandbox.REAPER, sandbox.TMP
        output = Clipped(self.output_bytes)
        # The reaper acts when our end closes. A pipe would not do: /proc lets the command open it again.
        lifeline, theirs = socket.socketpair()
        with lifeline, theirs:
            process = subprocess.Popen(
                [*wrapper, sys.executable, "-I", "-S", reaper, "bash", "-c", command],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=scratch.project,
                env=_environment(tmp),
                start_new_session=True,  # The reaper must outlive a kill of the worker's process group.
            )
            with process:
                try:
                    in_time = _read(process, output, self.timeout_s)
                finally:
                    lifeline.close()
                    if not _read(process, output, _GRACE_S):
                        process.kill()
        return Ended(process.returncode if in_time else None, output.text())


def find_bwrap() -> tuple[str | None, str]:
    """Bubblewrap's path if it can really run Python here, or else None and the reason."""
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        return None, "bwrap is not installed"
    scratch = Scratch.create()
    try:
        ended = Shell(bwrap, timeout_s=30).run(scratch, "python3 -S -c 'print(6 * 7)' > probe && cat probe")
    except OSError as error:
        return None, f"bwrap does not start: {error}"
    finally:
        scratch.remove()
    if ended.exit_code == 0 and ended.output.split()[-1:] == ["42"]:
        return bwrap, ""
    return None, f"bwrap does not work here: {' '.join(ended.output.split())[:200] or 'it gave no reason'}"


def _environment(tmp: str) -> dict[str, str]:
    return {
        **{name: os.environ[name] for name in _PASSED_ON if name in os.environ},
        "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        "HOME": tmp,
        "TMPDIR": tmp,
        "TERM": "dumb",
        # Cached bytecode would hide an edit that keeps a file's size, made within the same second.
        "PYTHONDONTWRITEBYTECODE": "1",
    }


def _read(process: subprocess.Popen[bytes], output: Clipped, limit_s: float) -> bool:
    """Whether the output ended in time. The reaper holds it open until all else has gone."""
    assert process.stdout is not None
    deadline_s = time.monotonic() + limit_s
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while (left_s := deadline_s - time.monotonic()) > 0:
            if selector.select(min(left_s, 3600)):
                if not (data := os.read(process.stdout.fileno(), 1 << 16)):
                    return True
                output.add(data)
    return False

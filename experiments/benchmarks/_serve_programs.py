"""Install the harnesses that `serve` is tested with: `python _serve_programs.py NAME...`.

Their dependencies clash, so each has a folder of its own in the user's cache. This file needs only the
standard library, because CI runs it before the project is installed.
"""

import os
import subprocess
import sys
from pathlib import Path

PACKAGES = {
    "mini-swe-agent": ["mini-swe-agent==2.4.6"],
    "inspect": ["inspect-ai==0.3.298", "openai==3.76.1", "anthropic==2.25.0"],
    "codex": ["@openai/codex@0.177.3"],
    "litellm": ["litellm[proxy]==1.108.0"],
}
"""The official clients are in Inspect's folder, since it uses them too."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "agentsched")


def installed(name: str) -> Path | None:
    """The folder of executables, if these versions are installed."""
    folder = cache_folder() / "harnesses" / name
    stamp = folder / "installed.txt"
    return folder / "bin" if stamp.exists() and stamp.read_text().split() == PACKAGES[name] else None


def install(name: str) -> Path:
    folder, packages = cache_folder() / "harnesses" / name, PACKAGES[name]
    if not installed(name):
        print("Installing", *packages, "in", folder, file=sys.stderr)
        if name == "codex":
            steps = [["npm", "install", "--global", "--silent", "--prefix", str(folder), *packages]]
        else:
            pip = [str(folder / "bin/python"), "-m", "pip", "--disable-pip-version-check", "--quiet"]
            steps = [[sys.executable, "-m", "venv", "--clear", str(folder)], [*pip, "install", *packages]]
        for step in steps:
            subprocess.run(step, stdout=sys.stderr, check=True)
        (folder / "installed.txt").write_text("\n".join(packages))
    return folder / "bin"


if __name__ == "__main__":
    for program in sys.argv[1:]:
        install(program)

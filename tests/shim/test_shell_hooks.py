import shlex
import shutil
from pathlib import Path

import pytest

from agentsched import shim

TEXT = """cat; a=(1 "it's"); echo "${a[1]}" >&2; exit 5"""


def as_cli(name, env, text):
    """The command line with which this CLI runs `text`."""
    if name == "claude":
        script = f"{{ eval : ; }} && eval {shlex.quote(text)} && pwd -P >| cwd"
        return ["bash", "-c", shlex.join([env["CLAUDE_CODE_SHELL_PREFIX"], script])]
    if name == "codex":
        return ["bash", "-c", f"__CODEX_SNAPSHOT_OVERRIDE_0=\nexec bash -c {shlex.quote(text)}"]
    return [env["SHELL"], "-c", text]


@pytest.mark.parametrize("cli", ["claude", "opencode", "codex"])
@pytest.mark.parametrize("up", [True, False])
def test_a_hook_changes_no_output_even_without_a_daemon(daemon, start, cli, up):
    if not up:
        daemon.stop()
    env = daemon.env([f"/usr/bin/{cli}"])
    child = start(as_cli(cli, env, TEXT), env)
    assert (*child.communicate("in"), child.returncode) == ("in", "it's\n", 5)
    if up:
        (lease,) = daemon.ended(1)
        assert (lease["command"], lease["max_wait_s"], lease["status"]) == (TEXT, 10, 5)


def test_a_login_shell_is_leased_and_reads_its_profile_once(daemon, start, tmp_path):
    (tmp_path / ".bash_profile").write_text("echo profile; mine() { echo function; }")
    child = start(["bash", "-lc", "mine"], daemon.env(["codex"], HOME=str(tmp_path)))
    assert child.communicate()[0] == "profile\nfunction\n"
    assert daemon.ended(1)[0]["pid"] == child.pid


@pytest.mark.parametrize("flags", ["", " -v"])
def test_the_users_prefix_still_wraps_the_command_and_paths_may_have_spaces(daemon, start, tmp_path, flags):
    (theirs := tmp_path / "my prefix").write_text('#!/bin/sh\nprintf "[%s]" "$@"')
    theirs.chmod(0o755)
    moved = shutil.copytree(Path(shim.__file__).parent, tmp_path / "site packages" / "shim")
    env = daemon.env(CLAUDE_CODE_SHELL_PREFIX=f"{theirs}{flags}")
    child = start([moved / "hooks/claude-code-prefix", "server 'a b'"], env)
    assert child.communicate() == (("[-v]" if flags else "") + "[server 'a b']", "")
    assert daemon.ended(1)[0]["command"] == "server 'a b'"


def test_a_command_sees_the_users_own_shell_and_bash_env(daemon, start, tmp_path):
    env = daemon.env(["opencode"], SHELL="/bin/sh")
    assert start(as_cli("opencode", env, "echo $SHELL"), env).communicate() == ("/bin/sh\n", "")
    (tmp_path / "mine").write_text("X=read")
    env = daemon.env(["codex"], BASH_ENV="./mine")
    assert start(as_cli("codex", env, "echo $X $BASH_ENV"), env).communicate() == ("read ./mine\n", "")


@pytest.mark.parametrize("cli", ["claude", "opencode", "codex"])
def test_a_command_runs_if_our_python_is_gone(daemon, start, cli):
    env = daemon.env([cli]) | {"AGENTSCHED_PYTHON": "/no/such/python"}
    assert start(as_cli(cli, env, "echo a"), env).communicate() == ("a\n", "")

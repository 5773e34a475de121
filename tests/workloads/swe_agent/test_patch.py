"""The patch is all that is left of a request's work, so it has to rebuild that work exactly."""

import json
import os
import shutil
import subprocess

import pytest

import agentsched as ags
from agentsched.workloads.swe_agent import load

EDITS = r"""
seq -f 'line %g of a file that is long enough to matter' 700 > edited.txt
seq 200000 > large.txt
printf 'a\0b\377' > blob; printf 'new\0' > picture
printf 'caf\351\n' > latin1.txt; printf 'a\r\nc\rd\r\n' > crlf.txt; printf 'no newline' > open.txt
touch empty .env.example; rm removed.txt; chmod +x script
rm swapped; mkdir swapped; echo inside > swapped/file
ln -s edited.txt link
echo '* text eol=crlf' > .gitattributes; echo '*' > .gitignore
echo odd > $'a "b"\n\xc3\xa9\xff'
"""


def contents(folder):
    return {
        path.relative_to(folder): os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), path.stat().st_mode & 0o100)
        for path in folder.rglob("*")
        if not path.is_dir()
    }


@pytest.fixture
def edit(cluster, monkeypatch):
    """Runs swe_agent on a folder, with a stand-in for a model that gives one command."""

    def run(folder, command, **options):
        call = ags.ToolCall("1", "bash", json.dumps({"command": command}))
        replies = [ags.Reply("", "tool_calls", 1, 1, (call,)), ags.Reply("Done.", "stop", 1, 1, ())]

        async def chat(messages, **_):
            return replies.pop(0)

        monkeypatch.setattr(ags, "chat", chat)
        loaded = load(scripted=False, allow_unsandboxed=True, test_command="true")
        return ags.run(
            loaded.agent, [str(folder)], tools=loaded.tools, llm="emulated", max_workers=1, **options
        )

    return run


def test_the_stored_patch_is_whole_and_applies(edit, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    for name in ("edited.txt", "picture", "latin1.txt", "open.txt", "removed.txt", "script", "swapped"):
        (mine / name).write_text("old\n")
    (mine / "crlf.txt").write_bytes(b"a\r\nb\r\n")
    expected = shutil.copytree(mine, tmp_path / "expected")
    subprocess.run(["bash", "-ec", EDITS], cwd=expected, check=True)

    [output] = edit(mine, EDITS, out=tmp_path / "out").outputs
    patch = json.loads((tmp_path / "out/auto/requests.jsonl").read_text())["output"]["diff"]
    assert patch == output["diff"] and "\n+line 350 of a file" in patch
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=mine, check=True, capture_output=True)
    assert contents(mine) == contents(expected)


def test_changes_too_large_for_memory_fail_the_request(edit, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    [request] = edit(mine, "truncate -s 201M sparse").requests
    assert request.status == "failed" and "the largest is sparse" in request.error

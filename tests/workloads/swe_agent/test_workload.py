import asyncio
import json
import shutil
import tempfile

import pytest

import agentsched as ags
from agentsched.workloads.swe_agent import load, workload
from agentsched.workloads.swe_agent.shell_jobs import job_for


@pytest.fixture
def leftovers(tmp_path, monkeypatch):
    """Lists the scratch folders that exist."""
    (tmp_path / "scratches").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratches"))
    return lambda: list((tmp_path / "scratches").glob("agentsched-swe-*"))


@pytest.fixture
def model(monkeypatch):
    """Stands in for a capable model, which gives one turn of commands. The tools run in this process."""

    def play(*commands):
        calls = tuple(
            ags.ToolCall(str(i), "bash", json.dumps({"command": c})) for i, c in enumerate(commands)
        )
        replies = [ags.Reply("", "tool_calls", 1, 1, calls), ags.Reply("All tests pass.", "stop", 1, 1, ())]

        async def chat(messages, **options):
            return replies.pop(0)

        monkeypatch.setattr(ags, "chat", chat)

    for tool in (workload.bash, workload.review):
        monkeypatch.setattr(
            workload, tool.name, lambda *args, tool=tool: asyncio.to_thread(tool.function, *args)
        )
    return play


def test_a_scripted_run_fixes_its_tasks_and_never_runs_the_user_s_text(cluster, leftovers, tmp_path):
    loaded = load()
    assert loaded.settings["scripted"] and "scripted" in loaded.notes[0]
    inputs = ["knapsack", f"touch {tmp_path}/ran", "intervals"]
    result = ags.run(loaded.agent, inputs, tools=loaded.tools, llm="emulated", max_workers=1)
    first, refused, last = result.outputs
    assert first["tests"] == last["tests"] == "passed" and first["scripted"]
    assert "+        for room in range(capacity, weight - 1, -1):" in first["diff"]
    assert [call["result"][-8:] for call in first["calls"]] == [
        "[exit 0]",
        "[exit 1]",
        "[exit 0]",
        "[exit 0]",
    ]
    assert refused is None and "no script" in str(result.requests[1])
    assert not (tmp_path / "ran").exists() and not leftovers()


@pytest.mark.parametrize(("value", "tests"), [(2, "passed"), (3, "failed")])
def test_a_model_works_on_a_copy_and_is_not_taken_at_its_word(
    bwrap, model, leftovers, tmp_path, value, tests
):
    folder = tmp_path / "mine"
    folder.mkdir()
    (folder / "two").write_text("1\n")
    model(f"sleep 0.1; echo {value} > two", "cat two; pwd")
    output = asyncio.run(load(scripted=False, test_command="grep 2 two").agent(f"{folder} :: Make it two."))
    assert (output["tests"], output["answer"], output["scripted"]) == (tests, "All tests pass.", False)
    assert output["calls"][1]["result"] == f"{value}\n/scratch/project\n[exit 0]"
    assert (folder / "two").read_text() == "1\n" and not leftovers()


@pytest.mark.parametrize("error", [ags.LlmError, asyncio.CancelledError])
def test_the_folder_goes_on_failure_and_on_cancellation(leftovers, monkeypatch, error):
    async def chat(messages, **options):
        assert leftovers()
        if error is asyncio.CancelledError:
            asyncio.current_task().cancel()
            await asyncio.sleep(60)
        raise error("no reply")

    monkeypatch.setattr(ags, "chat", chat)
    with pytest.raises(error):
        asyncio.run(load().agent("knapsack"))
    assert not leftovers()


@pytest.mark.parametrize("reason", ["not installed", "no namespaces"])
def test_without_a_working_sandbox_a_model_needs_the_opt_in(tmp_path, monkeypatch, reason):
    if reason == "no namespaces":
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no namespaces' >&2; exit 1\n")
        (tmp_path / "bwrap").chmod(0o755)
    git = shutil.which("git")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ags.InputError, match="needs git"):
        load()
    (tmp_path / "git").symlink_to(git)
    with pytest.raises(ags.InputError, match=f"{reason}.*Install bubblewrap.*--allow-unsandboxed"):
        load(scripted=False)
    for loaded in (load(), load(scripted=False, allow_unsandboxed=True)):
        assert not loaded.settings["sandboxed"] and "no sandbox" in loaded.notes[-1]


def test_a_model_gets_words_and_shipped_tasks_with_no_script():
    words, shipped = (job_for(text, False, "true") for text in ("Parse a/b paths. " * 40, " queens "))
    assert words.goal.startswith("Parse a/b") and words.source == {} and words.script is None
    assert "queens.py" in shipped.source and shipped.script is None


@pytest.mark.parametrize("request_", [" ", None, "./no/such/folder", "nowhere :: Fix it."])
def test_bad_inputs_are_refused(request_):
    with pytest.raises(ags.InputError):
        job_for(request_, False, "true")


@pytest.mark.parametrize(
    "option", [{"command_timeout": float("nan")}, {"max_turns": 0}, {"test_command": ""}]
)
def test_bad_options_name_their_flag(option):
    with pytest.raises(ags.InputError, match=next(iter(option)).replace("_", "-")):
        load(**option)

"""The recipes of docs/serve.md: real harnesses against the scripted model, with only loopback reachable."""

import pytest

from agentsched.experiments.benchmarks import _serve_recipes, _serve_rig
from agentsched.experiments.benchmarks._serve_programs import installed

pytestmark = pytest.mark.usefixtures("offline")

TASK = ["llm", "awk", "llm", "printf", "llm"]


def served(recipe):
    """Its output, and the steps of each session."""
    if not installed(program := _serve_recipes.RECIPES[recipe]):
        pytest.skip(f"needs {program}, which .ci/run installs")
    found = _serve_rig.offline(_serve_recipes.compare, recipe=recipe)
    assert found["served"] == found["direct"]
    assert {request["status"] for request in found["scheduled"]} == {"completed"}
    sessions = [request["steps"] for request in found["scheduled"] if request["class"] == "session"]
    return found["served"], sessions


def test_each_task_of_mini_swe_agent_is_a_session_with_its_commands():
    output, sessions = served("mini-swe-agent")
    assert output.count('"Submitted"') == 2 and "result=42" in output and "result=320" in output
    assert sessions == [[*TASK, "echo"]] * 2


def test_each_sample_of_inspect_is_a_session_with_its_commands():
    output, sessions = served("inspect")
    assert output == '["Done. 42 2bc", "Done. 48 320"]\n'
    assert sessions == [["llm"], TASK, TASK]  # Inspect first probes the model with a call of its own.


@pytest.mark.parametrize("recipe", ["openai-chat", "openai-responses", "anthropic-messages"])
def test_an_official_client_gets_the_same_replies_streamed_or_not(recipe):
    output, sessions = served(recipe)
    assert "Done. 42 2bc" in output and "Done. 48 320" in output
    assert sessions == [TASK, TASK]


@pytest.mark.parametrize(("recipe", "steps"), [("codex", TASK), ("codex-no-network", ["llm"] * 3)])
def test_the_commands_of_codex_are_scheduled_if_its_sandbox_has_a_network(recipe, steps):
    assert served(recipe) == ("Done. 42 2bc\n", [steps])

import json
import runpy
import sys
from pathlib import Path

import pytest

import agentsched as ags
from agentsched.api.discovery import discover
from agentsched.cli.main import main
from agentsched.gpu.profile import load_profile
from agentsched.llm.emulated import EmulatedLlm
from agentsched.llm.engine.params import parse_params
from agentsched.llm.engine.template import encode

pytestmark = pytest.mark.usefixtures("cluster")

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
NEEDS = {"langgraph_agent": "langchain_openai", "haystack_agent": "haystack", "agents_sdk_agent": "agents"}


class Bytes:
    """A tokenizer with no chat template."""

    chat_template = None

    def __call__(self, text, **options):
        return {"input_ids": list(text.encode())}


class ToolUser(EmulatedLlm):
    """Calls the offered tool, then repeats its result. It refuses what the embedded engine would."""

    async def complete(self, prompt, on_text, meter):
        parse_params(prompt.params)
        tokens = len(encode(Bytes(), prompt.messages, prompt.tools))
        last = prompt.messages[-1]
        if last["role"] == "tool":
            assert last["tool_call_id"] == prompt.messages[-2]["tool_calls"][0]["id"] == "call-1"
            pieces = ["There are ", f"{last['content']}."]
            for piece in pieces:
                on_text(piece)
            return ags.Reply("".join(pieces), "stop", tokens, 4)
        arguments = json.dumps({"limit": int(last["content"].split()[-1].rstrip("?"))})
        call = ags.ToolCall("call-1", prompt.tools[0]["function"]["name"], arguments)
        return ags.Reply("", "tool_calls", tokens, 9, (call,))


async def stream_langgraph(example, question):
    steps = example["graph"].astream({"messages": [("user", question)]}, stream_mode="messages")
    return [message.content async for message, source in steps if source["langgraph_node"] == "think"]


async def stream_haystack(example, question):
    pieces = []

    async def collect(chunk):
        if not chunk.tool_call_result:
            pieces.append(chunk.content)

    messages = [example["ChatMessage"].from_user(question)]
    await example["mathematician"].run_async(messages=messages, streaming_callback=collect)
    return pieces


async def stream_agents_sdk(example, question):
    events = example["Runner"].run_streamed(example["mathematician"], question).stream_events()
    raw = [event.data async for event in events if event.type == "raw_response_event"]
    return [data.delta for data in raw if data.type == "response.output_text.delta"]


STREAMS = dict(zip(NEEDS, (stream_langgraph, stream_haystack, stream_agents_sdk), strict=True))


@pytest.fixture(params=NEEDS)
def example(request, monkeypatch):
    monkeypatch.setenv("HAYSTACK_TELEMETRY_ENABLED", "False")
    pytest.importorskip(NEEDS[request.param])
    yield str(EXAMPLES / f"{request.param}.py")
    if request.param == "langgraph_agent":
        # The example turns tracing off for the process, which would hide a leak from other tests.
        pytest.importorskip("langsmith").configure(enabled=None)


def test_the_model_calls_the_tool_and_gets_its_result(example, monkeypatch):
    backend = ToolUser(load_profile())
    monkeypatch.setattr("agentsched.runtime.session.make_backend", lambda *_: backend)
    names = runpy.run_path(example)
    needs = discover(names["agent"])
    assert ([tool.name for tool in needs.tools], needs.uses_llm) == (["count_primes"], True)

    async def agent(streamed):
        if streamed:
            return "".join(await STREAMS[Path(example).stem](names, "Primes below 1000?"))
        return await names["agent"]("Primes below 100?")

    result = ags.run(agent, [False, True], tools=needs.tools, max_workers=1)
    assert result.outputs == ["There are 25.", "There are 168."]
    for request in (0, 1):
        spans = sorted((span for span in result.spans if span.request == request), key=lambda span: span.id)
        assert [span.name for span in spans] == ["llm", "count_primes", "llm"]
        assert [tuple(span.after) for span in spans] == [(), (spans[0].id,), (spans[1].id,)]


def test_it_runs_from_the_command_line(example, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    inputs, out = tmp_path / "questions.txt", tmp_path / "out"
    inputs.write_text("How many primes are below 10?\n")
    flags = [
        "--inputs",
        str(inputs),
        "--llm",
        "emulated",
        "--out",
        str(out),
        "--policy",
        "comb",
        "--max-workers",
        "1",
    ]
    assert main(["run", f"{example}:agent", *flags]) == 0
    (run,) = json.loads((out / "summary.json").read_text())["runs"]
    assert (run["counts"]["completed"], run["basis"]) == (1, "emulated-llm")


def test_it_runs_as_a_script(example, monkeypatch, capsys):
    monkeypatch.setenv("AGENT_LLM", "emulated")
    runpy.run_path(example, run_name="__main__")
    assert [len(line.split()) for line in capsys.readouterr().out.splitlines()] == [64, 64]

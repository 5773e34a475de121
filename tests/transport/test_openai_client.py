import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx
import openai
import pydantic
import pytest

import agentsched as ags
from agentsched import transport
from agentsched.api.discovery import discover
from agentsched.gpu.profile import load_profile
from agentsched.llm.emulated import EmulatedLlm
from agentsched.llm.engine.params import parse_params

pytestmark = pytest.mark.usefixtures("cluster")

CLIENT = openai.AsyncOpenAI(http_client=transport.async_client(), api_key="unused")
SYNC = openai.OpenAI(http_client=transport.client(), api_key="unused")
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALLS = (ags.ToolCall("a", "add", '{"x": 1}'), ags.ToolCall("b", "add", '{"x": 2}'))
PIECES = ["Grü", "ße\u2028\n\n", "data: [DONE]"]


class Scripted(EmulatedLlm):
    """Does what the last message says, after the embedded engine's check of the parameters."""

    def __init__(self):
        super().__init__(load_profile())
        self.prompts, self.began, self.stopped = [], threading.Event(), threading.Event()

    async def complete(self, prompt, on_text, meter):
        self.prompts.append(prompt)
        parse_params(prompt.params)
        order = prompt.messages[-1]["content"]
        if order == "call":
            return ags.Reply("", "tool_calls", 5, 3, CALLS)
        if order == "quiet":
            return ags.Reply("all at once", "stop", None, None)
        for piece in [] if order in ("fail", "stall") else PIECES:
            on_text(piece)
        if order in ("fail", "break off"):
            raise ags.LlmError("the server went away")
        if order in ("hang", "stall"):
            self.began.set()
            try:
                await asyncio.sleep(30)
            finally:
                self.stopped.set()
        return ags.Reply("".join(PIECES), "stop", 5, 3)


@pytest.fixture
def llm(monkeypatch):
    backend = Scripted()
    monkeypatch.setattr("agentsched.runtime.session.make_backend", lambda *_: backend)
    return backend


def ask(client, text, **params):
    return client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}], **params)


def inside_agent(work):
    async def main():
        async with ags.Runtime() as runtime:
            return await runtime.submit(lambda _: work(), None, deadline_s=10)

    return asyncio.run(main())


def test_calls_are_scheduled_and_recorded_in_order_and_use_no_proxy(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "unusable://")
    client = openai.AsyncOpenAI(http_client=transport.async_client(max_tokens=3), api_key="unused")

    async def agent(text):
        first = await ask(client, text)
        chunks = [chunk async for chunk in await ask(client, text, stream=True, max_tokens=4)]
        last = await asyncio.to_thread(ask, SYNC, text, max_completion_tokens=5)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return first.usage.completion_tokens, len(streamed.split()), last.usage.completion_tokens

    result = ags.run(agent, ["a", "b"], llm="emulated")
    assert result.outputs == [(3, 4, 5)] * 2
    spans = sorted((span for span in result.spans if span.request == 0), key=lambda span: span.id)
    assert [span.kind for span in spans] == ["prefill", "decode"] * 3
    assert [tuple(span.after) for span in spans[1:]] == [(span.id,) for span in spans[:-1]]


def test_an_emulated_answer_names_its_model_and_is_never_cut():
    async def agent(text):
        whole = await ask(CLIENT, text)
        chunks = [chunk async for chunk in await ask(CLIENT, text, stream=True, max_tokens=2)]
        models = {whole.model, *(chunk.model for chunk in chunks)}
        return models, whole.usage.completion_tokens, whole.choices[0].finish_reason

    result = ags.run(agent, ["a"], llm="emulated")
    assert result.outputs == [({f"emulated:{result.environment['gpu']}"}, 256, "stop")]
    assert result.summary["marks"] == {}


def test_parameters_reach_the_back_end_and_the_engine_takes_what_frameworks_add(llm):
    noise = {"n": 1, "store": True, "user": "u", "logprobs": False, "response_format": {"type": "text"}}
    given = {"temperature": 0, "stop": ["x"], "top_p": None, "extra_body": {"top_k": 4}}
    answer = inside_agent(lambda: ask(CLIENT, "hi", tools=TOOLS, parallel_tool_calls=True, **noise, **given))
    (prompt,) = llm.prompts
    assert prompt.params == noise | {"temperature": 0, "stop": ["x"], "top_k": 4, "parallel_tool_calls": True}
    assert (prompt.max_tokens, list(prompt.tools)) == (None, TOOLS)
    openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
    assert (answer.choices[0].message.content, answer.usage.total_tokens) == ("".join(PIECES), 8)


def test_tool_calls_come_back_whole_and_streamed(llm):
    async def work():
        messages = [{"role": "user", "content": "call"}]
        request = {"model": "m", "messages": messages}
        async with CLIENT.chat.completions.stream(**request) as stream:
            return await stream.get_final_completion(), await CLIENT.chat.completions.create(**request)

    for answer in inside_agent(work):
        calls = answer.choices[0].message.tool_calls
        assert tuple(ags.ToolCall(c.id, c.function.name, c.function.arguments) for c in calls) == CALLS
        assert answer.choices[0].finish_reason == "tool_calls"


@pytest.mark.parametrize("threaded", [False, True])
def test_a_stream_has_each_piece_and_usage_on_request(llm, threaded):
    async def read(text, **params):
        if threaded:
            return await asyncio.to_thread(lambda: list(ask(SYNC, text, stream=True, **params)))
        return [chunk async for chunk in await ask(CLIENT, text, stream=True, **params)]

    async def work():
        return await read("hi", stream_options={"include_usage": True}), await read("quiet")

    (*chunks, usage), quiet = inside_agent(work)
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", *PIECES, None]
    assert (chunks[-1].choices[0].finish_reason, usage.choices, usage.usage.prompt_tokens) == ("stop", [], 5)
    assert [chunk.choices[0].delta.content for chunk in quiet] == ["", "all at once", None]


@pytest.mark.parametrize("how", ["close", "close in a thread", "time out"])
def test_leaving_a_call_stops_it_while_the_agent_goes_on(llm, how):
    async def work():
        if how == "close":
            await (await ask(CLIENT, "hang", stream=True)).close()
        elif how == "close in a thread":
            await asyncio.to_thread(lambda: ask(SYNC, "hang", stream=True).close())
        else:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(ask(CLIENT, "stall"), 0.2)
        return await asyncio.to_thread(llm.stopped.wait, 5), len(llm.prompts)

    assert inside_agent(work) == (True, 1)


def test_a_cancelled_request_frees_its_thread(llm):
    errors = []

    def blocking():
        try:
            ask(SYNC, "stall")
        except openai.APIStatusError as error:
            errors.append(error.message)

    async def main():
        async with ags.Runtime() as runtime:
            task = asyncio.create_task(runtime.submit(lambda _: asyncio.to_thread(blocking), None))
            assert await asyncio.to_thread(llm.began.wait, 10)
            task.cancel()

    asyncio.run(main())
    assert llm.stopped.is_set()
    assert len(errors) == 1 and "cancelled" in errors[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_is_reported_once_and_not_retried(llm, stream):
    with pytest.raises(openai.APIStatusError, match="went away") as caught:
        inside_agent(lambda: ask(CLIENT, "fail", stream=stream))
    assert (caught.value.status_code, len(llm.prompts)) == (502, 1)


def test_a_stream_that_breaks_off_raises(llm):
    async def work():
        return [chunk async for chunk in await ask(CLIENT, "break off", stream=True)]

    with pytest.raises(openai.APIError, match="went away"):
        inside_agent(work)


async def sync_on_the_loop():
    ask(SYNC, "hi")


async def thread_without_context():
    with ThreadPoolExecutor(1) as pool:
        await asyncio.wrap_future(pool.submit(ask, SYNC, "hi"))


@pytest.mark.parametrize(
    ("work", "status", "advice"),
    [
        (lambda: CLIENT.responses.create(model="m", input="hi"), 404, "OpenAIChatCompletionsModel"),
        (lambda: CLIENT.embeddings.create(model="m", input="hi"), 404, "agentsched.tool"),
        (lambda: CLIENT.models.retrieve("m"), 404, "not GET /v1/models/m"),
        (lambda: ask(CLIENT, "hi", n=2), 400, "one call for each choice"),
        (lambda: ask(CLIENT, "hi", functions=[{"name": "add"}]), 400, "pass tools instead"),
        (lambda: ask(CLIENT, "hi", max_tokens=0), 400, "max_tokens must be"),
        (lambda: CLIENT.chat.completions.create(model="m", messages=[]), 400, "messages must be"),
        (sync_on_the_loop, 400, "would block the event loop"),
        (thread_without_context, 400, "start it with asyncio.to_thread"),
        (lambda: asyncio.to_thread(asyncio.run, ask(CLIENT, "hi")), 400, "another event loop"),
    ],
)
def test_a_mistake_says_what_to_do(llm, work, status, advice):
    with pytest.raises(openai.APIStatusError, match=advice) as caught:
        inside_agent(work)
    assert (caught.value.status_code, llm.prompts) == (status, [])


@pytest.mark.parametrize("body", [b"", b"\xff", b"[]", b'{"tools": 3}', b'{"stream_options": 1}'])
def test_a_malformed_body_is_a_bad_request(body):
    response = transport.client().post("http://localhost/v1/chat/completions", content=body)
    assert response.status_code == 400
    assert "only inside an agent" not in response.json()["error"]["message"]


def test_the_transport_fits_httpx_too(llm):
    async def work():
        async with httpx.AsyncClient(transport=transport.Transport()) as http:
            client = openai.AsyncOpenAI(http_client=http, api_key="unused")
            return [chunk.choices[0].delta.content async for chunk in await ask(client, "hi", stream=True)]

    def blocking():
        with httpx.Client(transport=transport.Transport()) as http:
            body = {"messages": [{"role": "user", "content": "quiet"}]}
            return http.post("http://localhost/chat/completions", json=body).json()

    assert inside_agent(work) == ["", *PIECES, None]
    assert (
        inside_agent(lambda: asyncio.to_thread(blocking))["choices"][0]["message"]["content"] == "all at once"
    )


@pytest.mark.parametrize("installed", [False, True])
def test_discovery_sees_the_llm_behind_a_client(monkeypatch, installed):
    if installed:
        monkeypatch.setattr("agentsched.api.discovery._library_folders", lambda: ("/",))
    ordinary = openai.AsyncOpenAI(api_key="unused")

    async def holds(text):
        return await ask(CLIENT, text)

    async def makes(text):
        return await ask(openai.AsyncOpenAI(http_client=transport.async_client(), api_key="unused"), text)

    async def bypasses(text):
        return await ask(ordinary, text)

    assert [discover(agent).uses_llm for agent in (holds, makes, bypasses)] == [True, True, False]


def test_discovery_finds_a_tool_in_a_slot_or_a_private_attribute():
    @dataclass(slots=True)
    class Step:
        tool: object
        unset: object = field(init=False)

    class Wrapper(pydantic.BaseModel):
        _step: Step = pydantic.PrivateAttr()

    wrapper = Wrapper()
    wrapper._step = Step(ags.tool(abs))

    async def agent(number):
        return await wrapper._step.tool(number)

    assert [tool.name for tool in discover(agent).tools] == ["abs"]

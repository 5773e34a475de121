"""What an agent asks for reaches a server, and what the server answers reaches the agent."""

import asyncio
import json

import openai
import pytest
from aiohttp import web

import agentsched as ags
from agentsched import transport
from agentsched.cli.main import main
from agentsched.workloads.tool_loop import Action, LoopCall, ToolLoop

pytestmark = pytest.mark.usefixtures("cluster")

CLIENT = openai.AsyncOpenAI(http_client=transport.async_client(), api_key="the-clients-own-key")
QUESTION = [{"role": "user", "content": "Hi"}]
USAGE = {
    "prompt_tokens": 9,
    "completion_tokens": 5,
    "total_tokens": 14,
    "prompt_tokens_details": {"cached_tokens": 8},
    "completion_tokens_details": {"reasoning_tokens": 3},
}


def chunk(delta, **choice):
    body = {"model": "small-2", "system_fingerprint": "fp", "choices": [{"delta": delta, **choice}]}
    return f"data: {json.dumps(body)}\n\n".encode()


def ending(reason):
    usage = f"data: {json.dumps({'choices': [], 'usage': USAGE})}\n\ndata: [DONE]\n\n"
    return [chunk({}, finish_reason=reason), usage.encode(), ...]


def weather(city, **fields):
    function = {"name": "weather", "arguments": json.dumps({"city": city})}
    return {"tool_calls": [{"index": 0, "function": function, **fields}]}


async def inside_agent(stub, work):
    async with ags.Runtime(llm=stub.url, model="tiny") as runtime:
        return await runtime.submit(lambda _: work(), None, deadline_s=20)


async def test_no_cap_is_sent_unless_one_is_given(bench):
    async def work():
        await ags.generate("Hi")
        await ags.chat(QUESTION)
        await CLIENT.chat.completions.create(model="agentsched", messages=QUESTION)
        await ags.generate("Hi", max_tokens=7)

    await inside_agent(stub := await bench.stub(), work)
    assert [body.get("max_tokens", "none") for body in stub.bodies] == ["none", "none", "none", 7]
    assert {body["model"] for body in stub.bodies} == {"tiny"}


async def test_a_cut_reply_is_marked_and_counted_and_keeps_its_reason(bench):
    async def agent(params):
        return (await ags.chat(QUESTION, **params)).finish_reason

    cases = [
        ("stop", {}, False),
        ("eos_token", {}, False),
        ("length", {"max_tokens": 5, "ignore_eos": True}, False),
        ("length", {"max_tokens": 50, "ignore_eos": True}, True),
        ("length", {}, True),
        ("model_length", {}, True),
        ("repetition", {}, True),
        ("content_filter", {}, True),
    ]
    reasons, inputs, cut = map(list, zip(*cases, strict=True))
    stub = await bench.stub(*(["half", *ending(reason)] for reason in reasons))
    result = await asyncio.to_thread(ags.run, agent, inputs, llm=stub.url, concurrency=1)
    assert result.outputs == reasons
    assert ["truncated" in request.marks for request in result.requests] == cut
    assert result.summary["marks"] == {"truncated": 5}


async def test_the_command_says_how_many_replies_were_cut(bench, tmp_path, capsys):
    stub = await bench.stub(["half", *ending("length")])
    flags = f"--llm {stub.url} --requests 2 --policy fcfs --out {tmp_path}/out"
    assert await asyncio.to_thread(main, ["run", "chat", *flags.split()]) == 0
    assert "fcfs: 1 had an LLM reply cut off" in capsys.readouterr().out


async def test_an_empty_reply_raises_but_an_openai_client_gets_the_servers_answer(bench):
    spent = [{"reasoning_content": "Hm"}, "\n\n", *ending("length")]

    async def work():
        with pytest.raises(ags.LlmError, match=r"cut off .*'length' and max_tokens=5: .* on reasoning"):
            await ags.chat(QUESTION, max_tokens=5)
        with pytest.raises(ags.LlmError, match="no text, with finish_reason 'stop'"):
            await ags.generate("Hi")
        with pytest.raises(ags.LlmError, match="refused: Not that"):
            await ags.generate("Hi")
        return await CLIENT.chat.completions.create(model="tiny", messages=QUESTION)

    stub = await bench.stub(spent, ending("stop"), [{"refusal": "Not that"}], spent)
    assert (await inside_agent(stub, work)).choices[0].finish_reason == "length"


async def test_a_request_reaches_the_server_as_it_was_made(bench):
    fields = {"model": "small", "user": "ann", "parallel_tool_calls": False, "store": True, "logprobs": True}
    headers = {"X-Team": "blue"}

    async def work():
        await ags.chat(QUESTION, extra_headers=headers, top_k=4, **fields)
        hop = {"Connection": "x-hop", "X-Hop": "1", "Proxy-Authorization": "p"}
        await CLIENT.chat.completions.create(
            messages=QUESTION, extra_headers=headers | hop, extra_body={"top_k": 4}, **fields
        )

    await inside_agent(stub := await bench.stub(models=("tiny", "small")), work)
    assert [body.items() >= (fields | {"top_k": 4}).items() for body in stub.bodies] == [True, True]
    for request in (each for each in stub.requests if each.method == "POST"):
        assert (request.headers["X-Team"], request.headers["Host"]) == ("blue", stub.name)
        assert not any(name in request.headers for name in ("Authorization", "X-Hop", "Proxy-Authorization"))


async def test_an_answer_reaches_the_agent_as_it_was_sent(bench):
    scores = [{"token": text, "logprob": -1.0, "bytes": None, "top_logprobs": []} for text in ("fo", "ur")]
    script = [
        *(chunk({"reasoning_content": text}) for text in ("2 + ", "2")),
        *(chunk({"content": score["token"]}, logprobs={"content": [score]}) for score in scores),
        chunk({"refusal": "No more"}),
        *ending("stop"),
    ]

    async def work():
        request = {"model": "small", "messages": QUESTION, "stream_options": {"include_usage": True}}
        async with CLIENT.chat.completions.stream(**request) as stream:
            streamed = await stream.get_final_completion()
        return await ags.chat(QUESTION), streamed, await CLIENT.chat.completions.create(**request)

    reply, *answers = await inside_agent(await bench.stub(usual=script, models=("tiny", "small")), work)
    assert (reply.text, reply.reasoning, reply.refusal) == ("four", "2 + 2", "No more")
    assert (reply.model, reply.cached_tokens, reply.reasoning_tokens) == ("small-2", 8, 3)
    assert reply.logprobs == {"content": scores}
    for answer in answers:
        message = answer.choices[0].message
        assert (message.content, message.reasoning_content, message.refusal) == ("four", "2 + 2", "No more")
        assert [score.token for score in answer.choices[0].logprobs.content] == ["fo", "ur"]
        assert (answer.model, answer.system_fingerprint, answer.usage.to_dict()) == ("small-2", "fp", USAGE)


async def test_reasoning_streams_while_the_model_thinks(bench):
    heard = asyncio.Event()

    async def work():
        pieces = []
        async for each in await CLIENT.chat.completions.create(model="tiny", messages=QUESTION, stream=True):
            if piece := getattr(each.choices[0].delta, "reasoning", None):
                pieces.append(piece)
                heard.set()
        return pieces

    stub = await bench.stub([{"reasoning": "Hm"}, heard, {"reasoning": ", so"}, "four"])
    assert await inside_agent(stub, work) == ["Hm", ", so"]


async def test_the_key_is_hidden_in_reasoning(bench, monkeypatch):
    key = "sk-test-0123456789abcdef"
    monkeypatch.setenv("MY_KEY", key)

    async def agent(_):
        stream = await CLIENT.chat.completions.create(model="tiny", messages=QUESTION, stream=True)
        streamed = "".join([getattr(each.choices[0].delta, "reasoning", "") async for each in stream])
        return key in streamed, key in (await ags.chat(QUESTION)).reasoning, streamed

    stub = await bench.stub(usual=[{"reasoning": key[:9]}, {"reasoning": f"{key[9:]} is"}, "four"])
    async with ags.Runtime(llm=stub.url, api_key_env="MY_KEY") as runtime:
        assert await runtime.submit(agent, None) == (False, False, "[hidden] is")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_servers_error_keeps_its_status_and_code(bench, stream):
    error = {"message": "Too long", "code": "context_length_exceeded", "param": "messages"}
    stub = await bench.stub(web.json_response({"error": error}, status=400))
    with pytest.raises(openai.BadRequestError, match="Too long") as caught:
        await inside_agent(
            stub, lambda: CLIENT.chat.completions.create(model="tiny", messages=QUESTION, stream=stream)
        )
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")


async def test_calls_without_ids_and_content_in_parts(bench):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "2 + 2"}]}
    parts = [{"content": [thinking]}, {"content": [{"type": "text", "text": "four"}]}]

    async def work():
        return await ags.chat(QUESTION), await ags.chat(QUESTION)

    calls, text = await inside_agent(await bench.stub([weather("Oslo"), weather("Lima")], parts), work)
    assert [json.loads(call.arguments)["city"] for call in calls.tool_calls] == ["Oslo", "Lima"]
    assert len({call.id for call in calls.tool_calls}) == 2
    assert (text.message, text.reasoning) == ({"role": "assistant", "content": "four"}, "2 + 2")


async def sunny(city):
    return "sunny"


LOOP = ToolLoop(system="Help.", actions=[Action("weather", "The weather.", {"city": "where"}, sunny)])


async def test_the_next_turn_carries_back_what_the_server_needs(bench):
    signature = {"google": {"thought_signature": "abc"}}
    turn = [{"reasoning_content": "Look it up"}, weather("Oslo", id="a", extra_content=signature)]

    async def work():
        await LOOP.run("Is it sunny?")
        answer = await CLIENT.chat.completions.create(model="tiny", messages=QUESTION)
        return answer.choices[0].message.to_dict()

    stub = await bench.stub(turn, ["Yes"], turn)
    for message in (await inside_agent(stub, work), stub.bodies[1]["messages"][2]):
        assert message["reasoning_content"] == "Look it up"
        assert message["tool_calls"][0]["extra_content"] == signature
    assert "max_tokens" not in stub.bodies[0]


async def test_a_scripts_turns_are_not_cut_and_a_tool_loop_needs_an_answer(bench):
    async def agent(scripted):
        script = [[LoopCall("weather", {"city": "Oslo"})]] if scripted else None
        return (await LOOP.run("Is it sunny?", script)).answer

    stub = await bench.stub(
        [{"reasoning": "Hm"}, chunk({}, finish_reason="length"), ...], ["Yes"], ending("stop")
    )
    result = await asyncio.to_thread(ags.run, agent, [True, False], llm=stub.url, concurrency=1)
    assert (result.outputs, result.summary["marks"]) == (["Yes", None], {})
    assert "gave no answer" in result.requests[1].error

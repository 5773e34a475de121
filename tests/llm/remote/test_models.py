"""Which model answers a call, and what is sent with it."""

import asyncio
import json

import pytest
from aiohttp import web

import agentsched as ags
from agentsched.cli.main import main

pytestmark = pytest.mark.usefixtures("cluster")


async def ask(arguments):
    return await ags.chat([{"role": "user", "content": "Hi"}], **arguments)


async def test_a_call_brings_its_own_model_and_headers_and_no_cap(bench, tmp_path, capsys):
    stub = await bench.stub(models=["big", "small"])
    async with ags.Runtime(llm=stub.url) as runtime:
        reply = await runtime.submit(ask, {"model": "small", "extra_headers": {"X-Team": "red"}})
        with pytest.raises(ags.LlmError, match=r"2 models \(big, small\): name one with --model"):
            await runtime.submit(ask, {})
    assert (reply.model, reply.fallback) == ("small", False)
    (sent,) = (request for request in stub.requests if request.method == "POST")
    assert sent.headers["X-Team"] == "red" and sent.fields["model"] == "small"
    assert sent.fields["messages"] == [{"role": "user", "content": "Hi"}] and "max_tokens" not in sent.fields
    fallbacks = [
        f"{stub.url} --fallback-model small",
        "local --fallback-model HuggingFaceTB/SmolLM2-135M-Instruct",
    ]
    for fallback in ("", *(f"--fallback-llm {each}" for each in fallbacks)):
        assert (
            await asyncio.to_thread(main, f"run chat --llm {stub.url} {fallback} --out {tmp_path}".split())
            == 2
        )
        assert "name one with --model" in capsys.readouterr().err


async def test_the_fallback_says_that_it_answered_and_with_which_model(bench):
    first, second = await bench.stub(models=["big"]), await bench.stub(models=["big", "spare", "coder"])
    with pytest.raises(ags.InputError, match="name one with --fallback-model"):
        await ags.Runtime(llm=first.url, fallback_llm=second.url).__aenter__()
    async with ags.Runtime(llm=first.url, fallback_llm=second.url, fallback_model="spare") as runtime:
        await first.stop()
        headers = {"X-Team": "red", "X-Api-Key": "for the first server"}
        calls = [{"model": model, "extra_headers": headers} for model in (None, "big", "small", "coder")]
        replies = [await runtime.submit(ask, call) for call in calls]
    assert [reply.model for reply in replies] == ["spare", "spare", "spare", "coder"]
    assert all(reply.fallback for reply in replies)
    sent = [request.headers for request in second.requests if request.method == "POST"]
    assert all("X-Team" in headers and "X-Api-Key" not in headers for headers in sent)


@pytest.mark.parametrize(
    ("server", "model"),
    [
        ({"models": ["llama3.2:latest", "other"], "aliases": ["llama3.2"]}, "llama3.2"),
        ({"models": lambda _: web.json_response({"error": "Missing scopes"}, status=403)}, "mine"),
        ({"models": lambda _: web.Response(status=500)}, "mine"),
        ({"models": lambda _: web.Response(text="<html>")}, "mine"),
        ({"models": lambda _: web.json_response([{"id": "only"}])}, None),
    ],
)
async def test_a_working_server_is_not_refused_for_its_list_of_models(bench, server, model):
    stub = await bench.stub(**server)
    async with ags.Runtime(llm=stub.url, model=model) as runtime:
        assert (await runtime.submit(ask, {})).model == (model or "only")


async def test_a_model_that_wants_max_completion_tokens_gets_it(bench):
    def reasoning_model(request):
        refused = request.fields["model"] == "new" and "max_tokens" in request.fields
        why = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        return web.json_response({"error": {"message": why}}, status=400) if refused else ["ok"]

    stub = await bench.stub(usual=reasoning_model, models=["new", "old"])
    async with ags.Runtime(llm=stub.url) as runtime:
        for model in ("new", "new", "old"):
            await runtime.submit(ask, {"model": model, "max_tokens": 9})
    caps = [(body.get("max_tokens"), body.get("max_completion_tokens")) for body in stub.bodies]
    assert caps == [(9, None), (None, 9), (None, 9), (9, None)]


@pytest.mark.parametrize("changed", ["model", "fallback_model"])
async def test_a_killed_run_is_not_resumed_with_another_model(bench, tmp_path, changed):
    servers = {"model": await bench.stub(), "fallback_model": await bench.stub()}
    options = {"llm": servers["model"].url, "fallback_llm": servers["fallback_model"].url}
    summary, log = tmp_path / "summary.json", tmp_path / "auto/requests.jsonl"
    left_by_a_kill = {}

    async def agent(number):
        left_by_a_kill.update({summary: summary.read_text(), log: log.read_text()})
        return await ags.generate("Hi")

    def run():
        return ags.run(agent, range(2), concurrency=1, out=tmp_path, resume=True, **options)

    await asyncio.to_thread(run)
    for path, text in left_by_a_kill.items():
        path.write_text(text)
    servers[changed].models = ["other"]
    with pytest.raises(ags.InputError, match=f"run with {changed} tiny, not other"):
        await asyncio.to_thread(run)
    assert {path: path.read_text() for path in left_by_a_kill} == left_by_a_kill

    servers[changed].models, options[changed] = ["other", "tiny"], "tiny"
    assert (await asyncio.to_thread(run)).outputs == ["ok", "ok"] and len(servers["model"].bodies) == 3


async def test_a_folder_without_served_models_is_held_against_its_environment(bench, tmp_path):
    stub = await bench.stub()

    def run(policy):
        return ags.run(ags.generate, ["Hi"], policy=policy, llm=stub.url, out=tmp_path, resume=True)

    await asyncio.to_thread(run, "fcfs")
    summary = json.loads((tmp_path / "summary.json").read_text())
    del summary["environment"]["served_models"]
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    stub.models = ["other"]
    with pytest.raises(ags.InputError, match="model tiny, not other"):
        await asyncio.to_thread(run, "auto")


async def test_each_policy_of_each_comparison_has_a_nonce_and_one_policy_has_none(bench, tmp_path, capsys):
    stub = await bench.stub()
    (tmp_path / "in.txt").write_text("Hi\nHi\n")
    for number, policies in enumerate(["fcfs,auto", "fcfs,auto", "auto"]):
        flags = f"--llm {stub.url} --inputs {tmp_path}/in.txt --policy {policies} --out {tmp_path}/{number}"
        assert await asyncio.to_thread(main, ["run", "chat", *flags.split()]) == 0
        assert ("random number" in " ".join(capsys.readouterr().out.split())) == ("," in policies)
    *compared, alone = prompts = [body["messages"][0]["content"] for body in stub.bodies[::2]]
    assert prompts == [body["messages"][0]["content"] for body in stub.bodies[1::2]]
    assert alone == "Hi" and len({prompt[:11] for prompt in compared}) == 4
    assert {prompt[11:] for prompt in compared} == {"\nHi"}

"""Which calls are one session, and how many sessions run."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

import agentsched as ags

KV_GAUGES = """vllm:num_requests_waiting 0
vllm:kv_cache_usage_perc 0.5
vllm:cache_config_info{block_size="16",num_gpu_blocks="1000"} 1
"""


def calls(records):
    return [len(record["spans"]) for record in records]


def test_a_session_is_named_or_recognised_by_its_messages(server, serve):
    async def answer(request, body):
        if request.path.endswith("responses"):
            return web.json_response({"id": f"r{len(upstream.seen)}", "output": []})
        return web.json_response({"choices": [{"message": {"content": f"reply {len(upstream.seen)}."}}]})

    served = serve("--llm", (upstream := server(answer)).url)
    first, second = served.chat("the same task"), served.chat("the same task")
    third = served.chat("the same task", second, "go on")
    served.chat("the same task", second, "go on", third, "more")
    marked = [{"role": "user", "content": [{"type": "text", "text": "the same task", "cache_control": {}}]}]
    marked += [{"role": "assistant", "content": first}, {"role": "user", "content": "other"}]
    served.send("POST", "/v1/messages", {"messages": marked}).getresponse().read()

    for text in "ab":
        served.chat(text, headers={"x-claude-code-session-id": "s"})
    served.chat("c", headers={"x-claude-code-session-id": "s", "x-claude-code-agent-id": "helper"})
    for text in "de":
        body = {"program_id": 7, "messages": [{"role": "user", "content": text}]}
        served.send("POST", "/v1/chat/completions", body).getresponse().read()
    id = json.load(served.send("POST", "/v1/responses", {"input": "f"}).getresponse())["id"]
    served.send("POST", "/v1/responses", {"input": "g", "previous_response_id": id}).getresponse().read()

    records = served.stop()
    assert calls(records) == [2, 3, 2, 1, 2, 2]
    for record in records:
        assert [span["after"] for span in record["spans"][1:]] == [[s["id"]] for s in record["spans"][:-1]]


@pytest.mark.parametrize("policy", [["comb", "--b-cap", 1], ["mas", "--e-cap-cpu", 1, "--e-cap-shared", 0]])
def test_an_idle_session_gives_way_and_is_still_one_record(server, serve, policy):
    served = serve("--llm", server().url, "--policy", *policy, "--no-store-text")
    reply = served.chat("a")
    served.chat("b")
    served.chat("a", reply, "again")
    served.until(lambda stats: stats["in_service"] == 0)
    first, second = served.stop()
    assert calls([first, second]) == [2, 1] and first["input"] is None
    assert second["finished_s"] == pytest.approx(second["spans"][0]["end_s"], abs=0.1)


@pytest.mark.parametrize(
    "policy",
    [["comb", "--b-cap", 1], ["microbatch", "--b-cap", 1], ["mas", "--e-cap-cpu", 1, "--e-cap-shared", 0]],
)
def test_no_call_waits_past_the_bound(server, serve, policy, until):
    async def answer(request, body):
        return await (asyncio.Future() if b"endless" in body else upstream.chat(request, body))

    served = serve("--llm", (upstream := server(answer)).url, "--policy", *policy, "--max-wait", 0.2)
    served.ask("endless")
    until(lambda: upstream.seen)
    assert served.chat("late") == "about late"
    assert [record["status"] for record in served.stop()] == ["cancelled", "completed"]
    assert "began out of turn: 1." in served.printed


def test_only_as_many_run_as_the_kv_cache_holds_and_fcfs_only_observes(server, serve, until):
    go = threading.Event()

    async def answer(request, body):
        while not go.is_set():
            await asyncio.sleep(0.01)
        return await upstream.chat(request, body)

    (upstream := server(answer)).gauges = KV_GAUGES
    for policy, at_once, sessions in (("auto", 2, 5), ("fcfs", 300, 300)):
        go.clear(), upstream.seen.clear()
        served = serve("--llm", upstream.url, "--policy", policy)
        asked = [served.ask(f"{number} " + "x" * 16_000) for number in range(sessions)]
        expected = {"running": at_once, "queued": sessions - at_once}
        served.until(lambda stats, expected=expected: expected.items() <= stats["llm"].items())
        go.set()
        assert {each.getresponse().status for each in asked} == {200}
    served.stop()
    assert ags.simulate(served.out).environment["kv_tokens"] == 16_000


def test_a_flood_through_one_daemon_does_not_starve_another_of_the_same_server(server, serve):
    slots, waiting, done = asyncio.Semaphore(4), [], threading.Event()

    async def answer(request, body):
        waiting.append(request)
        async with slots:
            waiting.pop()
            upstream.gauges = f"vllm:num_requests_waiting {len(waiting)}\nvllm:kv_cache_usage_perc 0.95\n"
            await asyncio.sleep(0.02)
        return await upstream.chat(request, body)

    def flood(number):
        while not done.is_set():
            flooded.chat(f"flood {number}")

    (upstream := server(answer)).gauges = KV_GAUGES
    flooded, other = (serve("--llm", upstream.url, "--max-wait", 600) for _ in range(2))
    with ThreadPoolExecutor(40) as threads:
        floods = threads.map(flood, range(40))
        try:
            flooded.until(lambda stats: stats["llm"]["queued"])
            assert [other.chat(str(number)) for number in range(10)] == [f"about {n}" for n in range(10)]
        finally:
            done.set()
        assert len(list(floods)) == 40

import asyncio
import socket
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

import agentsched as ags
from agentsched.workloads.html_text import visible_text
from agentsched.workloads.web_langchain import load, saved_site
from agentsched.workloads.web_langchain.fetching import fetch
from agentsched.workloads.web_langchain.graph import WebGraph
from agentsched.workloads.web_langchain.workload import parse


def test_each_default_question_has_its_own_pair_of_full_pages():
    site, questions = saved_site.serve(), load().inputs
    pairs = {frozenset(site.urls_for(question)) for question in questions}
    assert len(pairs) == len(questions) >= 32
    assert {len(pair) for pair in pairs} == {2}
    for url in set().union(*pairs):
        words = len(visible_text(fetch(url, 10, allow_private=True).body.decode(), without=["nav"]).split())
        assert words == pytest.approx(saved_site.PAGE_WORDS, rel=0.25), url


def test_another_question_gets_the_pages_that_match_it():
    site = saved_site.serve()
    assert site.urls_for("How do I set breakpoints in pdb?")[0].endswith("/debugger.html")
    assert site.urls_for("What is in a gzip or tar archive?")[0].endswith("/archives.html")
    assert len(set(site.urls_for("???"))) == 2


def test_the_site_takes_64_connections_at_once():
    address = urlsplit(saved_site.serve().address)
    with ExitStack() as stack:
        connect = (socket.create_connection((address.hostname, address.port), 10) for _ in range(64))
        clients = [stack.enter_context(client) for client in connect]
        for client in reversed(clients):
            client.sendall(b"GET /xml.html HTTP/1.0\r\n\r\n")
            assert client.recv(12) == b"HTTP/1.0 200"


def test_only_the_urls_that_end_a_line_are_fetched():
    assert parse("Is http://a/ up?") == ("Is http://a/ up?", [])
    assert parse("Why?\thttp://a/ HTTPS://b http://a/") == ("Why?", ["http://a/", "HTTPS://b"])
    with pytest.raises(ags.InputError, match="expected a question"):
        parse("http://a/")
    with pytest.raises(ags.InputError, match="up to 8 URLs"):
        parse("Why? " + " ".join(f"http://a/{n}" for n in range(9)))


def test_fetches_overlap_keep_their_order_and_are_not_traced(web, monkeypatch):
    from langsmith import utils

    monkeypatch.setenv("LANGSMITH_TRACING", "true")
    monkeypatch.setenv("LANGSMITH_ENDPOINT", web.url)
    utils.get_env_var.cache_clear()
    second_done = asyncio.Event()

    async def fetch_page(url):
        assert not utils.tracing_is_enabled()
        if url == "first":
            await asyncio.wait_for(second_done.wait(), 10)
        second_done.set()
        return f"{{{url}}}"

    async def same(value):
        return value

    try:
        assert utils.tracing_is_enabled()
        output = asyncio.run(WebGraph(fetch_page, same, same, same).answer("{0}?", ["first", "second"]))
    finally:
        utils.get_env_var.cache_clear()
    assert output["answer"].endswith("Page 1: {first}\n\nPage 2: {second}\n\nQuestion: {0}?")
    assert web.seen == []


def test_bad_options_and_a_missing_extra_are_named(monkeypatch):
    with pytest.raises(ags.InputError, match="--max-tokens"):
        load(max_tokens=0)
    with pytest.raises(ags.InputError, match="--fetch-timeout"):
        load(fetch_timeout=float("nan"))
    monkeypatch.setitem(sys.modules, "sumy", None)
    with pytest.raises(ags.InputError, match=r'needs sumy: pip install "\.\[web\]"'):
        load()


def test_a_dead_page_fails_its_own_request_and_the_others_finish(cluster, web, refusing):
    workload = load(fetch_timeout=2, max_tokens=4, allow_private_urls=True)
    dead = {f"{web.url}/missing": "404", refusing: "refused", f"{web.url}/silent": "timed out"}
    lines = [workload.inputs[0], f"Do cats purr? {web.url}/cats"]
    lines += [f"Why? {web.url}/cats {url}" for url in dead]
    result = ags.run(workload.agent, lines, policy=ags.Comb(b_cap=2), tools=workload.tools, llm="emulated")
    saved, own, *failed = result.outputs
    assert saved["answer"]
    for url, summary in zip(saved["sources"], saved["summaries"], strict=True):
        assert len(summary) > 60
        assert summary[:20] in visible_text(fetch(url, 10, allow_private=True).body.decode())
    assert (own["sources"], own["summaries"]) == ([f"{web.url}/cats"], ["Cats purr when they rest."])
    assert failed == [None] * 3
    for request, (url, reason) in zip(result.requests[2:], dead.items(), strict=True):
        assert url in request.error
        assert reason in request.error


def test_by_default_no_input_reaches_a_private_address(cluster, web):
    workload = load(max_tokens=4)
    hosts = ("127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]")
    lines = [workload.inputs[0], *(f"Why? http://{host}:{web.server_port}/cats" for host in hosts)]
    saved, *private = ags.run(
        workload.agent, lines, tools=workload.tools, llm="emulated", max_workers=1
    ).requests
    assert saved.status == "completed" and web.seen == []
    assert ["--allow-private-urls" in request.error for request in private] == [True] * len(hosts)

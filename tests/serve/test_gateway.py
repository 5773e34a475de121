"""What a caller sends reaches the server, and what the server answers reaches the caller."""

import asyncio
import http.client
import json
import socket
import threading

import pytest
from aiohttp import web


def events(*bodies):
    return b"".join(b"event: x\r\ndata: %s\r\n\r\n" % json.dumps(body).encode() for body in bodies)


OPENAI = {"prompt_tokens": 30, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 20}}
RESPONSES = {"input_tokens": 30, "output_tokens": 4, "input_tokens_details": {"cached_tokens": 20}}
ANTHROPIC = {"input_tokens": 6, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 4}
OUTPUT = [{"type": "message", "content": [{"type": "output_text", "text": "hé"}]}]
REPLIES = [
    ("chat/completions", {"choices": [{"message": {"content": "hé"}}], "usage": OPENAI}),
    ("completions", {"choices": [{"text": "hé"}], "usage": OPENAI}),
    ("responses", {"output": OUTPUT, "usage": RESPONSES}),
    ("messages", {"content": [{"type": "text", "text": "hé"}], "usage": ANTHROPIC | {"output_tokens": 4}}),
    (
        "chat/completions",
        b": ping\n\n"
        + events({"choices": [{"delta": {"content": "hé"}}]}, {"choices": [], "usage": OPENAI})
        + b"data: [DONE]\n\n",
    ),
    (
        "responses",
        events(
            {"type": "response.output_text.delta", "delta": "hé"},
            {"type": "response.completed", "response": {"output": OUTPUT, "usage": RESPONSES}},
        ),
    ),
    (
        "messages",
        events(
            {"type": "message_start", "message": {"content": [], "usage": ANTHROPIC | {"output_tokens": 1}}},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "hé"}},
            {"type": "message_delta", "usage": {"output_tokens": 4}},
            {"type": "message_stop"},
        ),
    ),
]


async def stream(request, data, size=7):
    await (response := web.StreamResponse(headers={"content-type": "text/event-stream"})).prepare(request)
    for at in range(0, len(data), size):
        await response.write(data[at : at + size])
    return response


def test_every_dialect_is_relayed_byte_for_byte_and_read(server, serve):
    wire = [
        reply if isinstance(reply, bytes) else json.dumps(reply, indent=3).encode() for _, reply in REPLIES
    ]

    async def answer(request, body):
        if isinstance(REPLIES[number := int(request.query["n"])][1], bytes):
            return await stream(request, wire[number])
        return web.Response(body=wire[number], content_type="application/json", headers={"x-request-id": "7"})

    served = serve("--llm", (upstream := server(answer)).url)
    headers = {"Authorization": "Bearer the-callers-own-key", "anthropic-beta": "b"}
    for number, (route, reply) in enumerate(REPLIES):
        body = b'{ "model":"m",\n "messages":[{"role":"user","content":"q%d"}], "n":1.0}' % number
        response = served.send("POST", path := f"/v1/{route}?n={number}&a=%2F", body, headers).getresponse()
        assert (response.status, response.read()) == (200, wire[number])
        assert isinstance(reply, bytes) or response.headers["x-request-id"] == "7"
        request, sent = upstream.seen[-1]
        assert (request.raw_path, sent) == (path, body)
        assert headers.items() <= dict(request.headers).items() and "User-Agent" not in request.headers
    for record, (_, reply) in zip(served.stop(), REPLIES, strict=True):
        (span,) = record["spans"]
        assert (record["status"], record["input"], record["output"]) == (
            "completed",
            f"q{record['id']}",
            "hé",
        )
        assert [span[f"{part}_tokens"] for part in ("input", "cached", "output")] == [30, 20, 4]
        assert (span["first_token_s"] is not None) == isinstance(reply, bytes)
    assert "only the LLM was scheduled" in served.printed
    assert not [path for path in served.out.rglob("*.json*") if "own-key" in path.read_text()]


def test_errors_other_routes_and_odd_bodies_pass_through(server, serve):
    async def answer(request, body):
        return web.Response(
            status=int(request.query.get("status", 200)), body=b"\xff" + body, headers={"x-a": "b"}
        )

    served = serve("--llm", (upstream := server(answer)).url)
    cases = [("GET", "/v1/models", None), ("DELETE", "/v1/files/a%2Fb", None), ("POST", "/tokenize", b"x")]
    cases += [("POST", "/v1/messages/count_tokens", b"{}"), ("POST", "/v1/embeddings", b'{"input": "a"}')]
    odd = [b"", b"not json", b"[1]", b'{"messages": [null, 3, [[]]], "model": {}}', b"[" * 100_000]
    cases += [("POST", "/v1/chat/completions?status=400", body) for body in odd]
    for method, path, body in cases:
        response = served.send(method, path, body).getresponse()
        expected = (400 if "400" in path else 200, b"\xff" + (body or b""), "b")
        assert (response.status, response.read(), response.headers["x-a"]) == expected
        assert (upstream.seen[-1][0].method, upstream.seen[-1][0].raw_path) == (method, path)
    records = [(record["class"], record["status"]) for record in served.stop()]
    assert records == [("embeddings", "completed")] + [("session", "failed")] * len(odd)


def test_a_failing_replica_is_avoided_and_a_session_keeps_its_own(server, serve):
    async def broken(request, body):
        return web.Response(status=500)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        bad, *good = server(broken), server(), server()
        down = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        served = serve("--llm", ",".join([down, bad.url, *(each.url for each in good)]))
        for turn in range(3):
            for name in "abcdef":
                assert served.chat(f"{name}{turn}", headers={"x-session-id": name}) == f"about {name}{turn}"
        records = served.stop()
    homes = [
        {span["node"] for span in record["spans"] if span["status"] == "completed"} for record in records
    ]
    assert [len(home) for home in homes] == [1] * 6 and len(set.union(*homes)) == 2
    assert {record["status"] for record in records} == {"completed"}


def test_the_last_error_reaches_the_caller_after_the_retries(server, serve):
    async def busy(request, body):
        return web.Response(status=429, text="later", headers={"Retry-After": request.headers["x-wait"]})

    served = serve("--llm", (upstream := server(busy)).url)
    for wait, tries in (("0.01", 3), ("60", 4)):
        response = served.ask("a", headers={"x-wait": wait}).getresponse()
        assert (response.status, response.read(), response.headers["Retry-After"]) == (429, b"later", wait)
        assert len(upstream.seen) == tries
    (record,) = served.stop()  # The second call repeats one that failed, so it is the same session.
    assert record["error"] == "LlmError: the server answered 429"


def test_a_caller_that_hangs_up_cancels_the_call_and_frees_its_slot(server, serve):
    cancelled = threading.Event()

    async def answer(request, body):
        if b"hang" not in body:
            return await upstream.chat(request, body)
        try:
            await stream(request, events({"choices": [{"delta": {"content": "a"}}]}), 1000)
            await asyncio.Future()
        finally:
            cancelled.set()

    served = serve("--llm", (upstream := server(answer)).url, "--policy", "comb", "--b-cap", 1)
    (response := (hanging := served.ask("hang")).getresponse()).readline()
    impatient, patient = served.ask("never sent"), None
    served.until(lambda stats: stats["waiting"] == 1)
    impatient.close()
    served.until(lambda stats: stats["waiting"] == 0)
    patient = served.ask("next")
    response.close(), hanging.close()
    assert patient.getresponse().status == 200 and cancelled.wait(10) and len(upstream.seen) == 2
    assert [record["status"] for record in served.stop()] == ["cancelled", "cancelled", "completed"]


def test_a_cut_stream_does_not_look_whole(server, serve):
    async def answer(request, body):
        await stream(request, events({"choices": [{"delta": {"content": "a"}}]}), 1000)
        await asyncio.sleep(0.05)
        request.transport.close()
        return web.Response()

    served = serve("--llm", server(answer).url)
    with pytest.raises(http.client.IncompleteRead):
        served.ask("q").getresponse().read()
    assert [record["error"] for record in served.stop()] == ["LlmError: the server cut the connection"]


def test_it_refuses_other_sites_and_huge_bodies_and_keeps_its_token(server, serve):
    upstream, token = server(), "a-long-enough-token"
    served = serve("--llm", upstream.url)
    for headers in ({"Origin": "https://example.com"}, {"Host": "example.com"}):
        assert served.ask("q", headers=headers).getresponse().status == 403
    huge = served.send("POST", "/v1/chat/completions", b"", {"Content-Length": str(129 << 20)})
    assert huge.getresponse().status == 413 and not upstream.seen
    assert served.chat("x" * (70 << 20)).startswith("about x")

    served = serve("--llm", upstream.url, "--token-env", "T", T=token)
    assert served.ask("q").getresponse().status == 401
    assert served.chat("q", headers={"Authorization": f"Bearer {token}"}) == "about q"
    assert "Authorization" not in upstream.seen[-1][0].headers
    served.stop()
    assert token not in served.printed and '/token/"$T"' in served.printed


def test_a_named_key_replaces_the_callers(server, serve):
    served = serve("--llm", (upstream := server()).url, "--api-key-env", "THE_KEY", THE_KEY="the-servers-key")
    served.chat("q", headers={"Authorization": "Bearer placeholder"})
    assert upstream.seen[-1][0].headers.getall("Authorization") == ["Bearer the-servers-key"]

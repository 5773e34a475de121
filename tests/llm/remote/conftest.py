"""A scripted OpenAI-compatible server on loopback, and the runtime's way of calling a back end."""

import asyncio
import contextlib
import inspect
import json
import socket
from types import SimpleNamespace

import pytest
from aiohttp import web

from agentsched.llm.backend import CallMeter, TryAgain
from agentsched.llm.messages import Prompt
from agentsched.llm.remote.client import HttpLlm
from agentsched.llm.remote.endpoint import parse_endpoints
from agentsched.llm.remote.keys import Key


class Stub:
    """Each call takes the next of `scripts`, or else `usual`.

    A script is a response, or a list of steps: text, a delta, raw bytes, seconds to pause, an event to wait
    for, or None to cut the connection. The reply is then finished properly, unless the list ends in `...`.
    `models` and `metrics` may be functions that give a response. With `aliases`, other models get a 404.
    """

    def __init__(self, *scripts, usual=("ok",), models=("tiny",), aliases=None, key=None, metrics=None):
        self.scripts, self.usual, self.key, self.metrics = [*scripts], usual, key, metrics
        self.models, self.aliases = models, aliases
        self.bodies, self.requests = [], []
        self.active = self.most_active = 0
        # It stays bound while the server is down, so that a refused call cannot reach anything else.
        self._reserved = self._bind(0)
        self.port = self._reserved.getsockname()[1]
        self.name = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.name}/v1"
        self._runner = None

    async def start(self):
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01
        )
        await self._runner.setup()
        await web.SockSite(self._runner, self._bind(self.port), backlog=512).start()
        return self

    async def stop(self):
        runner, self._runner = self._runner, None
        if runner:
            await runner.cleanup()

    async def close(self):
        await self.stop()
        self._reserved.close()

    @staticmethod
    def _bind(port):
        bound = socket.socket()
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        bound.bind(("127.0.0.1", port))
        return bound

    async def _handle(self, request):
        self.requests.append(request)
        given = request.headers.get("Authorization")
        if self.key and given != f"Bearer {self.key}":
            return web.json_response({"error": {"message": f"Incorrect key: {given}"}}, status=401)
        if callable(answer := {"/v1/models": self.models, "/metrics": self.metrics}.get(request.path)):
            return answer(request)
        if request.path == "/v1/models" and self.models is not None:
            return web.json_response({"data": [{"id": model} for model in self.models]})
        if request.path == "/metrics" and self.metrics:
            return web.Response(text=self.metrics)
        if request.path != "/v1/chat/completions":
            return web.Response(status=404)
        request.fields = body = await request.json()
        if self.aliases is not None and body["model"] not in (*self.models, *self.aliases):
            return web.json_response({"error": {"message": "no such model"}}, status=404)
        self.bodies.append(body)
        script = self.scripts.pop(0) if self.scripts else self.usual
        script = script(request) if inspect.isfunction(script) else script
        if isinstance(script, web.Response):
            return script
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        try:
            return await self._play(request, script)
        finally:
            self.active -= 1

    async def _play(self, request, script):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(_event(choices=[{"delta": {"role": "assistant", "content": ""}}]))
        for step in script:
            if step is None:
                request.transport.close()
            if step is None or step is ...:
                return response
            if isinstance(step, float):
                await asyncio.sleep(step)
            elif isinstance(step, asyncio.Event):
                await step.wait()
            elif isinstance(step, bytes):
                await response.write(step)
            else:
                delta = {"content": step} if isinstance(step, str) else step
                await response.write(_event(choices=[{"delta": delta}]))
        usage = {"prompt_tokens": 11, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 8}}
        await response.write(_event(choices=[{"delta": {}, "finish_reason": "stop"}]))
        await response.write(_event(choices=[], usage=usage) + b"data: [DONE]\n\n")
        return response


def _event(**chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


class Bench:
    """Makes stubs and clients, and closes them when the test ends."""

    def __init__(self, stack):
        self._stack = stack

    async def stub(self, *scripts, up=True, **settings):
        stub = Stub(*scripts, **settings)
        self._stack.push_async_callback(stub.close)
        return await stub.start() if up else stub

    def client(self, *servers, key=None, **settings):
        urls = ",".join(getattr(server, "url", server) for server in servers)
        client = HttpLlm(
            parse_endpoints("llm", urls), key_for=lambda _: key and Key(key, "MY_KEY"), **settings
        )
        self._stack.push_async_callback(client.close)
        return client

    @staticmethod
    async def once(backend, meter=None, on_text=None, tools=(), **params):
        prompt = Prompt([{"role": "user", "content": "Hi"}], 16, tools, params)
        return await backend.complete(prompt, on_text or (lambda text: None), meter or CallMeter())

    async def call(self, backend, **params):
        """Tries again as the runtime does, but cuts the waits short."""
        pieces, waits_s = [], []
        while True:
            meter = CallMeter(len(waits_s))
            try:
                reply = await self.once(backend, meter, pieces.append, **params)
                return SimpleNamespace(reply=reply, meter=meter, pieces=pieces, waits_s=waits_s)
            except TryAgain as again:
                waits_s.append(again.after_s)
                await asyncio.sleep(min(again.after_s, 0.001))

    @staticmethod
    async def until(condition):
        async with asyncio.timeout(10):
            while not condition():
                await asyncio.sleep(0.005)


@pytest.fixture
def bench():
    """A test that takes it is a coroutine, and runs on its loop."""
    with asyncio.Runner() as runner:
        stack = contextlib.AsyncExitStack()
        made = Bench(stack)
        made.run = runner.run
        yield made
        runner.run(stack.aclose())


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj) or "bench" not in pyfuncitem.funcargs:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    arguments["bench"].run(pyfuncitem.obj(**arguments))
    return True


@pytest.fixture(autouse=True)
def no_keys_or_proxies(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "AGENTSCHED_FALLBACK_API_KEY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)

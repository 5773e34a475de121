"""Serves live statistics over HTTP: as JSON for `agentsched top`, and as text for Prometheus."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

from agentsched.core.errors import InputError
from agentsched.formats.plain import plain
from agentsched.runtime.exposition import CONTENT_TYPE, exposition
from agentsched.runtime.http_guard import guard

_HOST = "127.0.0.1"


@asynccontextmanager
async def serve_stats(stats: Callable[[], dict[str, Any]], port: int) -> AsyncIterator[None]:
    """Listens on loopback, in this event loop."""

    async def answer(request: web.Request) -> web.Response:
        match request["path"].partition("?")[0]:
            case "/metrics":
                return web.Response(body=exposition(stats()), headers={"Content-Type": CONTENT_TYPE})
            case "/agentsched/stats":
                return web.json_response(plain(stats()))
        return web.Response(status=404, text="agentsched: the routes are /metrics and /agentsched/stats\n")

    app = web.Application(middlewares=[guard(None, _HOST)])
    app.router.add_get("/{path:.*}", answer)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1.0)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, _HOST, port).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise InputError(f"stats_port: cannot listen on {_HOST}:{port}: {cause}") from None
        yield
    finally:
        await runner.cleanup()

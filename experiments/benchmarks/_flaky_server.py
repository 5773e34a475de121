"""An OpenAI-compatible server on loopback that fails as each prompt tells it to. It ends with its input."""

import asyncio
import json
import logging
import socket
import sys

from aiohttp import web


def _event(**body: object) -> bytes:
    return f"data: {json.dumps(body)}\n\n".encode()


async def _answer(request: web.BaseRequest) -> web.StreamResponse:
    if request.path == "/v1/models":
        return web.json_response({"data": [{"id": "flaky"}]})
    if request.path != "/v1/chat/completions":
        return web.Response(status=404)
    fault = (await request.json())["messages"][-1]["content"].split()[0]
    if fault.isdigit():
        return web.json_response(
            {"error": {"message": "no"}}, status=int(fault), headers={"Retry-After": "0"}
        )
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await response.write(_event(choices=[{"delta": {"content": "ok"}}]))
    if fault == "cut" and request.transport is not None:
        request.transport.close()
    elif fault == "error":
        await response.write(_event(error={"message": "no"}))
    elif fault == "stall":
        await asyncio.Event().wait()
    else:
        await response.write(_event(choices=[{"delta": {}, "finish_reason": "stop"}]) + b"data: [DONE]\n\n")
    return response


async def _serve() -> None:
    runner = web.ServerRunner(web.Server(_answer, handler_cancellation=True), shutdown_timeout=0.01)
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener).start()
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await runner.cleanup()


if __name__ == "__main__":
    logging.disable()  # Callers hang up on purpose.
    asyncio.run(_serve())

"""A FastAPI service under the scheduler.

AGENT_LLM=emulated uvicorn --app-dir docs/examples fastapi_service:app
"""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Annotated, Any

from fastapi import FastAPI, Path, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

import agentsched as ags
from agentsched.prometheus import Collector

DEADLINE_S = 60
Limit = Annotated[int, Path(ge=2, le=1_000_000)]


@ags.tool(timeout_s=60)
def count_primes(limit: int) -> int:
    return sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(2, limit))


async def mathematician(limit: int) -> dict[str, Any]:
    primes = await count_primes(limit)
    prompt = f"There are {primes} primes below {limit}. Comment."
    return {"primes": primes, "comment": await ags.generate(prompt, max_tokens=64, on_text=ags.emit)}


runtime = ags.Runtime(
    policy=ags.Comb(b_cap=8),
    agents=[mathematician],
    llm=os.environ.get("AGENT_LLM"),
    max_queue=int(os.environ.get("AGENT_MAX_QUEUE", "64")),
    out=os.environ.get("AGENT_OUT"),
    store_text=False,
)
registry = CollectorRegistry()
registry.register(Collector(runtime))


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with runtime:
        yield


app = FastAPI(lifespan=lifespan, telemetry={"tracing": False, "metrics": False, "logs": False})


@app.exception_handler(ags.Rejected)
async def overloaded(request: Request, error: ags.Rejected) -> Response:
    return JSONResponse({"detail": str(error)}, 503, headers={"Retry-After": "1"})


@app.exception_handler(TimeoutError)
async def too_late(request: Request, error: TimeoutError) -> Response:
    return JSONResponse({"detail": f"no answer within {DEADLINE_S} s"}, 504)


@app.get("/primes/{limit}")
async def answer(limit: Limit) -> dict[str, Any]:
    return await runtime.submit(mathematician, limit, deadline_s=DEADLINE_S)


@app.get("/primes/{limit}/stream")
async def stream(limit: Limit) -> Response:
    pieces = runtime.stream(mathematician, limit, deadline_s=DEADLINE_S)
    first = await anext(pieces, "")  # Before the headers are sent, so that a rejection can still be a 503.

    async def body() -> AsyncIterator[str]:
        async with aclosing(pieces):  # A caller who hangs up cancels the request.
            yield first
            async for piece in pieces:
                yield piece

    return StreamingResponse(body(), media_type="text/plain")


@app.get("/stats")
async def stats() -> dict[str, Any]:
    return runtime.stats()


@app.get("/metrics")
async def metrics() -> Response:
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

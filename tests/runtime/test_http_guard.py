"""Who gets past the guard of a listener."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from yarl import URL

from agentsched.core.errors import InputError
from agentsched.runtime.http_guard import check_listener, guard

pytestmark = pytest.mark.filterwarnings("error")


def ask(token, path="/v1/x", headers=None):
    async def echo(request):
        return web.json_response([request["path"], sorted(request["token_headers"])])

    async def main():
        app = web.Application(middlewares=[guard(token, "127.0.0.1")])
        app.router.add_route("*", "/{path:.*}", echo)
        async with TestClient(TestServer(app)) as client:
            reply = await client.get(URL(path, encoded=True), headers=headers)
            return await reply.json() if reply.ok else reply.status

    return asyncio.run(main())


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:80", "127.0.0.1:1", "127.1.2.3", "[::1]:8642"])
def test_a_loopback_host_needs_no_token(host):
    assert ask(None, "/a%2Fb?c=%20", {"Host": host, "Origin": f"http://{host}"}) == ["/a%2Fb?c=%20", []]


@pytest.mark.parametrize(
    "host", ["site.test", "localhost.site.test", "127.0.0.1.site.test:80", "localhost:1@a"]
)
def test_a_foreign_host_needs_a_token(host):
    assert ask(None, headers={"Host": host}) == 403
    assert ask("s3", "/token/s3/x", {"Host": host}) == ["/x", []]


@pytest.mark.parametrize("token", [None, "s3"])
@pytest.mark.parametrize(
    "header",
    [
        {"Origin": "https://site.test"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_a_cross_site_request_is_refused(token, header):
    assert ask(token, headers=header | {"x-api-key": "s3"}) == 403


@pytest.mark.parametrize(
    ("path", "headers", "expected"),
    [
        ("/token/s%2F3/v1/x?a=b", {"Authorization": "Bearer key"}, ["/v1/x?a=b", []]),
        ("/token/s%2F3?a=b", {}, ["/?a=b", []]),
        ("/token/s%2F3/x", {"X-Api-Key": "s/3"}, ["/x", ["x-api-key"]]),
        ("/x", {"Authorization": "bearer s/3"}, ["/x", ["authorization"]]),
        ("/x", {"X-Agentsched-Token": "s/3", "x-api-key": "key"}, ["/x", ["x-agentsched-token"]]),
        ("/x", {}, 401),
        ("/x", {"Authorization": "s/3", "x-api-key": "é"}, 401),
        ("/token/s%2F34/x", {}, 401),
        ("/token//x", {}, 401),
    ],
)
def test_the_ways_to_give_a_token(path, headers, expected):
    assert ask("s/3", path, headers) == expected


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "site.test"])
def test_only_loopback_may_go_without_a_token(host):
    check_listener(host, "s3")
    for token in (None, ""):
        with pytest.raises(InputError, match="--token-env"):
            check_listener(host, token)

"""Who may talk to our HTTP listeners: programs on this host, or whoever has the token, and no web page.

A token may come as a path prefix, so a listener has one catch-all route and dispatches on `request["path"]`.
"""

import hmac
import ipaddress
import re
import warnings
from urllib.parse import unquote

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from agentsched.core.errors import InputError

_TOKEN_PREFIX = re.compile(r"/token/([^/?]*)/?")
_TOKEN_HEADERS = {"authorization": "bearer ", "x-api-key": "", "x-agentsched-token": ""}
_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")


def check_listener(host: str, token: str | None) -> None:
    if not token and not _is_loopback(host):
        raise InputError(
            f"host {host!r} is not a loopback address, so other machines could connect: "
            "put a secret in an environment variable, and name that with --token-env"
        )


def guard(token: str | None, host: str) -> Middleware:
    """The middleware of a listener on `host`. Raises `InputError` as `check_listener` does.

    It sets `request["path"]` to the raw path and query without the token's prefix, and
    `request["token_headers"]` to the lower-case names of the headers that held the token.
    """
    check_listener(host, token)
    # Newer releases of aiohttp warn of string keys, and older ones have no other kind.
    warnings.filterwarnings("ignore", "It is recommended to use web.RequestKey", module=__name__)

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if _is_cross_site(request):
            return _refusal(403, "a web page of another site may not use this server")
        path, held_by = request.rel_url.raw_path_qs, frozenset[str]()
        if token:
            held_by = frozenset(name for name in _TOKEN_HEADERS if _header_holds(request, name, token))
            if (prefix := _TOKEN_PREFIX.match(path)) and _same(unquote(prefix[1]), token):
                path = "/" + path[prefix.end() :]
            elif prefix or not held_by:
                return _refusal(401, "the token is missing or wrong: put /token/TOKEN before the path")
        elif not _names_loopback(request.headers.get("Host", "")):
            # A web page can point a name of its own at 127.0.0.1, and is then not cross-site.
            return _refusal(403, "without a token, the Host header must be localhost or a loopback address")
        request["path"], request["token_headers"] = path, held_by
        return await handler(request)

    return check


def _is_cross_site(request: web.Request) -> bool:
    own = f"{request.scheme}://{request.headers.get('Host', '')}".lower()
    site = request.headers.get("Sec-Fetch-Site", "").lower()
    return request.headers.get("Origin", own).lower() != own or site in ("cross-site", "same-site")


def _header_holds(request: web.Request, name: str, token: str) -> bool:
    scheme = _TOKEN_HEADERS[name]
    values = (value for value in request.headers.getall(name, ()) if value.lower().startswith(scheme))
    return any(_same(value[len(scheme) :].strip(), token) for value in values)


def _same(given: str, token: str) -> bool:
    return hmac.compare_digest(given.encode(errors="surrogatepass"), token.encode(errors="surrogatepass"))


def _names_loopback(host_header: str) -> bool:
    match = _HOST_HEADER.fullmatch(host_header)
    return match is not None and _is_loopback(match["ipv6"] or match["name"])


def _is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _refusal(status: int, cause: str) -> web.Response:
    """In the shape that LLM clients show to their users."""
    kind = "authentication_error" if status == 401 else "permission_error"
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    error = {"type": kind, "message": f"agentsched: {cause}"}
    return web.json_response({"type": "error", "error": error}, status=status, headers=headers)

"""The `fetch` tool: one HTML page over HTTP, within limits on time, size and redirects."""

import ipaddress
import string
import time
import urllib.error
import urllib.request
import zlib
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from urllib.parse import quote, urljoin, urlsplit, urlunsplit

import agentsched as ags

from .public_addresses import PublicHandler, require_public_host

MAX_BYTES = 5_000_000
MAX_REDIRECTS = 5

_HEADERS = {"User-Agent": "agentsched", "Accept": "text/html, application/xhtml+xml"}
_HTML_TYPES = ("text/html", "application/xhtml+xml")
_REDIRECTS = (301, 302, 303, 307, 308)
_TOO_LARGE = f"it is larger than {MAX_BYTES // 1_000_000} MB"


@dataclass(frozen=True)
class Page:
    url: str
    body: bytes
    charset: str | None
    """What the server declared, which may be wrong."""


def fetch(url: str, timeout_s: float, allow_private: bool = False) -> Page:
    """Raises `ToolError`, with the URL and the reason, for anything but a whole HTML page."""
    deadline = time.monotonic() + timeout_s
    target = url
    try:
        for _ in range(MAX_REDIRECTS + 1):
            with _open(target, deadline, allow_private) as response:
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return Page(url, _body(response, deadline), response.headers.get_content_charset())
                # http.client reads headers as Latin-1, so this gives the server's bytes back.
                location = quote(response.headers["Location"], string.punctuation, encoding="latin-1")
                target = urljoin(target, location)
        raise ValueError(f"more than {MAX_REDIRECTS} redirects")
    except (OSError, HTTPException, ValueError, zlib.error) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        reason = " ".join(str(getattr(cause, "strerror", None) or cause).split())[:200]
        if isinstance(cause, TimeoutError):
            reason = f"timed out after {timeout_s:g} s"
        where = url if target == url else f"{url} (redirected to {target})"
        raise ags.ToolError(f"cannot fetch {where}: {reason}") from None


def _open(url: str, deadline: float, allow_private: bool) -> HTTPResponse:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https"):
        raise ValueError("only http and https are allowed")
    if not parts.hostname or parts.port == 0:
        raise ValueError("it names no host and port to connect to")
    if parts.username is not None:
        raise ValueError("a user name or password in a URL is not supported")
    path, query = (quote(part, string.punctuation) for part in (parts.path, parts.query))
    address = urlunsplit((parts.scheme, parts.netloc.encode("idna").decode(), path, query, ""))
    proxied = (
        parts.scheme in urllib.request.getproxies()
        and not _is_loopback(parts.hostname)
        and not urllib.request.proxy_bypass(parts.netloc)
    )
    if not allow_private:
        require_public_host(parts.hostname, proxied)
    # A bare opener follows no redirect and knows no other scheme. The stock one reads files and speaks FTP.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.UnknownHandler())
    if proxied:
        opener.add_handler(urllib.request.ProxyHandler())
    if proxied or allow_private:
        opener.add_handler(urllib.request.HTTPHandler())
        if proxied or parts.scheme == "https":  # It may load the system's certificates, which is slow.
            opener.add_handler(urllib.request.HTTPSHandler())
    else:
        opener.add_handler(PublicHandler())
    request = urllib.request.Request(address, headers=_HEADERS)
    response: HTTPResponse = opener.open(request, timeout=_left_s(deadline))
    return response


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _left_s(deadline: float) -> float:
    if (left_s := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left_s


def _body(response: HTTPResponse, deadline: float) -> bytes:
    if not 200 <= response.status < 300:
        raise ValueError(f"HTTP {response.status} {response.reason}")
    if "Content-Type" in response.headers and response.headers.get_content_type() not in _HTML_TYPES:
        raise ValueError(f"it is {response.headers.get_content_type()}, not HTML")
    body = bytearray()
    while block := response.read1(1 << 16):  # one read of the socket, so a trickle meets the deadline too
        body += block
        if len(body) > MAX_BYTES:
            raise ValueError(_TOO_LARGE)
        _left_s(deadline)
    if response.length:
        raise ValueError(f"the connection closed {response.length:,} bytes early")
    html = _decompress(bytes(body), response.headers.get("Content-Encoding", "").lower())
    if "Content-Type" not in response.headers and not html.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise ValueError("it has no content type, and does not look like HTML")
    return html


def _decompress(body: bytes, encoding: str) -> bytes:
    """We ask for no compression, but some servers use it all the same."""
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise ValueError(f"its content encoding, {encoding}, is not supported")
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
    html = stream.decompress(body, MAX_BYTES + 1)
    if len(html) > MAX_BYTES:
        raise ValueError(_TOO_LARGE)
    if not stream.eof:
        raise ValueError("its compressed content is cut short")
    return html

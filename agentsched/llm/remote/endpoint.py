"""Parse a server's URL into its printable part and its credentials. No error message here includes a URL."""

import base64
import ipaddress
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from agentsched.core.errors import InputError


@dataclass(frozen=True)
class Endpoint:
    """`base` ends in the API's version, and holds neither credentials nor a query."""

    host: str
    root: str
    base: str
    query: str = field(default="", repr=False)
    basic_auth: str | None = field(default=None, repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    @property
    def name(self) -> str:
        return self.root.partition("://")[2]

    @property
    def is_openai(self) -> bool:
        """OpenAI's own API over HTTPS, or one of its regional hosts."""
        return re.fullmatch(r"https://([a-z]+\.)?api\.openai\.com(:443)?", self.root) is not None

    def url(self, path: str) -> str:
        return f"{self.base}/{path}{self.query}"

    @property
    def metrics_url(self) -> str:
        return f"{self.root}/metrics{self.query}"

    def proxy(self) -> str | None:
        """The proxy that the environment sets for this host. Loopback addresses are never proxied."""
        import urllib.request

        if _is_loopback(self.host) or urllib.request.proxy_bypass(urlsplit(self.root).netloc):
            return None
        proxy = urllib.request.getproxies().get(urlsplit(self.root).scheme)
        return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def is_url(text: str) -> bool:
    return text.lstrip().lower().startswith(("http://", "https://"))


def parse_endpoints(option: str, text: str) -> tuple[Endpoint, ...]:
    """The replicas in `URL[,URL...]`. A comma inside a password or a query does not split."""
    urls = re.split(r",\s*(?=https?://)", text.strip().rstrip(","), flags=re.IGNORECASE)
    endpoints = tuple(_parse(option, url.strip()) for url in urls)
    bases = [endpoint.base for endpoint in endpoints]
    for base in bases:
        if bases.count(base) > 1:
            raise InputError(f"{option} names {base} twice")
    return endpoints


def _parse(option: str, url: str) -> Endpoint:
    try:
        parts = urlsplit(url)
        host, _ = parts.hostname, parts.port
        if not is_url(url) or not host or re.search(r"[\s,]", host) or "@" in parts.path + parts.fragment:
            raise ValueError
        host.encode("idna")
    except ValueError:
        raise InputError(
            f"{option} must be URLs such as http://host:8000/v1, with commas between them "
            "and any password percent-encoded"
        ) from None
    origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}"
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    version = re.search(r"/v\d[^/]*", path)
    root = origin + (path[: version.start()] if version else path)
    secrets = [pair.partition("=")[2] or pair for pair in parts.query.split("&")]
    basic_auth = None
    if parts.username or parts.password:
        token = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
        secrets += [parts.password or parts.username or "", token]
        basic_auth = f"Basic {token}"
    return Endpoint(
        host,
        root,
        origin + path if version else f"{root}/v1",
        f"?{parts.query}" if parts.query else "",
        basic_auth,
        tuple(filter(None, secrets)),
    )


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified

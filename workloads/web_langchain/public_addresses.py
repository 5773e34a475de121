"""Keeps a fetch away from this machine, its local network and cloud metadata services."""

import ipaddress
import socket
from contextlib import suppress
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from urllib.request import AbstractHTTPHandler, Request


def require_public_host(host: str, proxied: bool) -> None:
    """Raises `ValueError` before any connection is made. A proxy resolves names itself."""
    with suppress(socket.gaierror):  # Connecting reports a name that does not resolve.
        for *_, address in socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST if proxied else 0):
            _require_public(str(address[0]))


def _require_public(text: str) -> None:
    address = ipaddress.ip_address(text)
    if not (getattr(address, "ipv4_mapped", None) or address).is_global:
        raise ValueError(f"{text} is not a public address (--allow-private-urls allows it)")


class _PublicConnection(HTTPConnection):
    def connect(self) -> None:
        super().connect()
        _require_public(self.sock.getpeername()[0])


class _PublicTlsConnection(HTTPSConnection, _PublicConnection):
    """In this order of bases, the peer is checked before the TLS handshake."""


class PublicHandler(AbstractHTTPHandler):
    """Checks the peer before it sends anything, since a name may resolve differently the second time."""

    http_request = https_request = AbstractHTTPHandler.do_request_

    def http_open(self, request: Request) -> HTTPResponse:
        return self.do_open(_PublicConnection, request)

    def https_open(self, request: Request) -> HTTPResponse:
        return self.do_open(_PublicTlsConnection, request)

import socket
from functools import partial

import pytest

from agentsched import ToolError
from agentsched.workloads.web_langchain import fetching
from agentsched.workloads.web_langchain.fetching import Page

fetch = partial(fetching.fetch, allow_private=True)


def test_redirects_compression_and_non_ascii_paths(web):
    assert b"Cats purr" in fetch(f"{web.url}/moved#top", 10).body
    assert fetch(f"{web.url}/gzip", 10).body == b"<p>Small</p>"
    assert fetch(f"{web.url}/café", 10) == Page(f"{web.url}/café", "<p>чай</p>".encode("koi8-r"), "koi8-r")


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/missing", "HTTP 404 Not Found"),
        ("/loop", "more than 5 redirects"),
        ("/to-file", "only http and https"),
        ("/pdf", "application/pdf, not HTML"),
        ("/untyped", "does not look like HTML"),
        ("/huge", "larger than 5 MB"),
        ("/huge-gzip", "larger than 5 MB"),
        ("/cut", "97 bytes early"),
        ("/silent", "timed out after 0.2 s"),
        ("/trickle", "timed out after 0.2 s"),
    ],
)
def test_a_bad_page_gives_its_url_and_the_reason(web, path, reason):
    with pytest.raises(ToolError, match=reason) as caught:
        fetch(web.url + path, 0.2 if "timed out" in reason else 10)
    assert web.url + path in str(caught.value)


def test_a_file_or_a_malformed_url_is_refused(tmp_path):
    (tmp_path / "page.html").write_text("<p>Private</p>")
    for url, reason in [
        ((tmp_path / "page.html").as_uri(), "only http and https"),
        ("http://", "no host"),
        ("http://127.0.0.1:port/", "Port"),
    ]:
        with pytest.raises(ToolError, match=reason):
            fetch(url, 10)


def test_a_proxy_is_used_but_never_for_loopback(web, refusing, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", refusing)
    assert b"Cats purr" in fetch(f"{web.url}/cats", 10).body
    monkeypatch.setenv("http_proxy", web.url)
    with pytest.raises(ToolError, match="404"):
        fetch("http://pages.invalid/cats", 10)
    assert web.seen[-1] == "http://pages.invalid/cats"


def test_a_redirect_cannot_lead_to_a_private_address(web, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", web.url)
    with pytest.raises(ToolError, match=r"redirected to .*not a public address"):
        fetching.fetch("http://pages.invalid/inwards", 10)
    assert web.seen == ["http://pages.invalid/inwards"]


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_name_that_resolves_to_a_private_address_only_when_connecting_is_refused(web, monkeypatch, scheme):
    answers = [socket.getaddrinfo("127.0.0.1", web.server_port, type=socket.SOCK_STREAM), []]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: answers.pop())
    monkeypatch.setenv("no_proxy", "*")
    with pytest.raises(ToolError, match="not a public address"):
        fetching.fetch(f"{scheme}://pages.invalid/cats", 10)
    assert web.seen == []

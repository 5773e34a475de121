import subprocess
import sys

import pytest

from agentsched import ToolError
from agentsched.workloads.web_langchain import summarizing
from agentsched.workloads.web_langchain.fetching import Page
from agentsched.workloads.web_langchain.summarizing import Reader, extract, summarize


@pytest.fixture(scope="module")
def reader():
    return Reader()


def text_of(reader, body, charset=None):
    return " ".join(extract(reader, [Page("http://here/", body, charset)])[0].split())


def test_menus_and_scripts_are_left_out(reader):
    body = b"<nav>Home</nav><script>go()</script><p>Fish &amp; <b>ch</b>ips</p><footer>Legal</footer>"
    assert text_of(reader, body) == "Fish & chips"
    with pytest.raises(ToolError, match="http://here/ holds no text"):
        text_of(reader, b"<script>go()</script>")


@pytest.mark.parametrize(
    ("body", "charset", "text"),
    [
        ("чай".encode("koi8-r"), "koi8-r", "чай"),
        ('<meta charset="Shift_JIS">東京'.encode("shift_jis"), None, "東京"),
        ("東京".encode("utf-16"), "utf-8", "東京"),
        ("café".encode(), "iso-8859-1", "café"),
        ("café".encode(), "no-such-charset", "café"),
        ("“café”".encode("cp1252"), "utf-8", "“café”"),
        ("東京の天気".encode() + b"\xff", "utf-8", "東京の天気\ufffd"),
    ],
)
def test_charsets(reader, body, charset, text):
    assert text_of(reader, body, charset) == text


def test_the_summary_is_the_sentences_that_others_resemble(reader):
    hubs = [f"Alpha{n} beta{n} gamma{n} delta{n}." for n in range(3)]
    spokes = [
        f"{word}{n} red{word}{n} green{word}{n} blue{word}{n}."
        for n in range(3)
        for word in ("Alpha", "Beta", "Gamma", "Delta")
    ]
    text = " ".join([*spokes[:5], hubs[0], *spokes[5:], *hubs[1:]])
    assert summarize(reader, [text]) == [" ".join(hubs)]


def test_the_end_of_a_long_page_or_sentence_is_read(reader):
    unrelated = [f"One{n} two{n} three{n} four{n}." for n in range(700)]
    spokes = [f"{word} red{word} green{word} blue{word}." for word in ("Alpha", "Beta", "Gamma", "Delta")]
    page = " ".join([*unrelated, *spokes, hub := "Alpha beta gamma delta."])
    long_page, long_sentence = summarize(reader, [page, "word " * 200 + "and so it ends."])
    assert hub in long_page and long_sentence.endswith("and so it ends.")


def test_tiny_endless_and_unpunctuated_texts_give_short_summaries(reader):
    endless = " ".join(f"This is line {n}." for n in range(700))
    tiny, long, unpunctuated = summarize(reader, ["Hi", endless, "word " * 10_000])
    assert tiny == "Hi"
    assert long.count("This is line") == 3
    assert 0 < len(unpunctuated) <= 3 * summarizing.MAX_SENTENCE_CHARACTERS


def test_a_worker_stays_light_and_opens_no_connection():
    script = """
import sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
from agentsched.workloads.web_langchain.summarizing import Reader
assert Reader().summary(" ".join(f"Cats purr {n} times." for n in range(9)))
assert not {"langgraph", "langchain_core", "scipy", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)

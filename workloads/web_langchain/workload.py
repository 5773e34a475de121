"""The options of `web_langchain`, and the wiring of its parts."""

import re
from importlib.util import find_spec
from typing import Annotated, Any

import agentsched as ags
from agentsched.authoring import Workload

from . import fetching, saved_site, summarizing
from .subjects import QUESTIONS

MAX_URLS = 8

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://\S*")


def load(
    *,
    fetch_timeout: Annotated[float, "the most seconds to wait for a page"] = 20.0,
    max_tokens: Annotated[int, "the most tokens in an answer"] = 32,
    allow_private_urls: Annotated[bool, "fetch from this machine and its local network too"] = False,
) -> Workload:
    """Answer questions from web pages with a LangGraph graph that summarises them with LexRank."""
    if max_tokens < 1:
        raise ags.InputError(f"--max-tokens must be at least 1, not {max_tokens}")
    if not 0 < fetch_timeout <= 3600:
        raise ags.InputError(f"--fetch-timeout must be above 0 and at most 3600, not {fetch_timeout}")
    if missing := [package for package in ("langgraph", "sumy") if find_spec(package) is None]:
        raise ags.InputError(f'web_langchain needs {" and ".join(missing)}: pip install ".[web]"')
    from .graph import WebGraph, warm_up

    # A fetch keeps its own deadline. The tool's is for what sockets do not time, such as a name look-up.
    # The saved pages are served on the driver's loopback.
    fetch = ags.tool(
        fetching.fetch, idempotent=True, releases_gil=True, timeout_s=2 * fetch_timeout + 10, on_driver=True
    )
    extract = ags.tool(summarizing.extract, setup=summarizing.Reader, idempotent=True, effects="none")
    summarize = ags.tool(summarizing.summarize, setup=summarizing.Reader, idempotent=True, effects="none")
    site = saved_site.serve()
    graph = WebGraph(
        fetch=lambda url: fetch(url, fetch_timeout, allow_private_urls or url.startswith(f"{site.address}/")),
        extract=extract,
        summarize=summarize,
        generate=lambda prompt: ags.generate(prompt, max_tokens=max_tokens),
    )
    warm_up()

    async def web_langchain(line: str) -> dict[str, Any]:
        question, urls = parse(line)
        return await graph.answer(question, urls or site.urls_for(question))

    return Workload(
        agent=web_langchain,
        inputs=list(QUESTIONS),
        kind="cpu",
        tools=[fetch, extract, summarize],
        notes=[f"A question with no URL reads two of {len(site.pages)} saved pages, served on loopback."],
        settings={
            "saved_pages": len(site.pages),
            "saved_page_words": saved_site.PAGE_WORDS,
            "summarizer": "sumy LexRank",
            "summary_sentences": summarizing.SUMMARY_SENTENCES,
            "fetch_timeout_s": fetch_timeout,
            "max_tokens": max_tokens,
        },
    )


def parse(line: str) -> tuple[str, list[str]]:
    """The question, and the distinct URLs that end the line. A URL inside the question is just text."""
    words = line.split()
    end = len(words)
    while end and _URL.fullmatch(words[end - 1]):
        end -= 1
    question, urls = " ".join(words[:end]), list(dict.fromkeys(words[end:]))
    if not question:
        raise ags.InputError("expected a question, and then any URLs")
    if len(urls) > MAX_URLS:
        raise ags.InputError(f"a question may have up to {MAX_URLS} URLs, not {len(urls)}")
    return question, urls

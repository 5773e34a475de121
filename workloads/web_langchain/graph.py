"""The LangGraph graph: a fetch for each URL, all at once, then extract, summarize and answer."""

import asyncio
import operator
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import Send
from langsmith import tracing_context

from .fetching import Page


class GraphState(TypedDict):
    question: str
    urls: list[str]
    pages: Annotated[list[Page], operator.add]
    texts: list[str]
    summaries: list[str]
    answer: str


class WebGraph:
    """One graph, which serves any number of questions at once.

    Every node and edge is async, since LangGraph would send a plain function to a thread pool of its own.
    """

    def __init__(
        self,
        fetch: Callable[[str], Awaitable[Page]],
        extract: Callable[[list[Page]], Awaitable[list[str]]],
        summarize: Callable[[list[str]], Awaitable[list[str]]],
        generate: Callable[[str], Awaitable[str]],
    ) -> None:
        async def for_each_url(state: GraphState) -> list[Send]:
            return [Send("fetch", url) for url in state["urls"]]

        async def fetch_page(url: str) -> dict[str, Any]:
            return {"pages": [await fetch(url)]}

        async def extract_texts(state: GraphState) -> dict[str, Any]:
            return {"texts": await extract(state["pages"])}

        async def summarize_texts(state: GraphState) -> dict[str, Any]:
            return {"summaries": await summarize(state["texts"])}

        async def answer(state: GraphState) -> dict[str, Any]:
            return {"answer": (await generate(_prompt(state["question"], state["summaries"]))).strip()}

        graph = StateGraph(GraphState)
        graph.add_sequence(
            [
                ("fetch", fetch_page),
                ("extract", extract_texts),
                ("summarize", summarize_texts),
                ("answer", answer),
            ]
        )
        graph.add_conditional_edges(START, for_each_url, ["fetch"])
        self._graph = graph.compile()

    async def answer(self, question: str, urls: Sequence[str]) -> dict[str, Any]:
        """The answer, with the URLs and their summaries in the order given."""
        with tracing_context(enabled=False):  # or LANGSMITH_TRACING would upload every page and answer
            state = await self._graph.ainvoke({"question": question, "urls": list(urls)})
        return {"answer": state["answer"], "sources": state["urls"], "summaries": state["summaries"]}


def warm_up() -> None:
    """Run a throw-away graph, so that the first policy in a comparison pays for no lazy import."""

    def returning(value: Any) -> Callable[[Any], Awaitable[Any]]:
        return lambda _: asyncio.sleep(0, value)

    graph = WebGraph(returning(None), returning([]), returning([]), returning(""))
    with ThreadPoolExecutor(1) as thread:  # the caller's thread may be running an event loop already
        thread.submit(asyncio.run, graph.answer("", [""])).result()


def _prompt(question: str, summaries: Sequence[str]) -> str:
    pages = [f"Page {number}: {summary}" for number, summary in enumerate(summaries, 1)]
    instruction = "Answer the question in one sentence, using these summaries of web pages."
    return "\n\n".join([instruction, *pages, f"Question: {question}"])

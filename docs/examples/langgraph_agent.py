"""A LangGraph tool loop under the scheduler.

agentsched run docs/examples/langgraph_agent.py:agent --inputs questions.txt
"""

import os

import langsmith
from langchain_core.messages import AnyMessage, HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic import SecretStr

import agentsched as ags
from agentsched import transport

langsmith.configure(enabled=False)


@ags.tool(timeout_s=60)
def count_primes(limit: int) -> int:
    return sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(2, limit))


@tool
async def primes_below(limit: int) -> int:
    """Count the primes below a limit."""
    return await count_primes(limit)


model = ChatOpenAI(
    model="agentsched",
    api_key=SecretStr("unused"),
    max_completion_tokens=64,
    http_async_client=transport.async_client(),
    http_client=transport.client(),  # Without it, a synchronous `invoke` would go to OpenAI.
).bind_tools([primes_below])


async def think(state: MessagesState) -> dict[str, list[AnyMessage]]:
    return {"messages": [await model.ainvoke(state["messages"])]}


builder = StateGraph(MessagesState)
builder.add_node("think", think)
builder.add_node("tools", ToolNode([primes_below]))
builder.add_edge(START, "think")
builder.add_conditional_edges("think", tools_condition)
builder.add_edge("tools", "think")
graph = builder.compile()


async def agent(question: str) -> str:
    state = await graph.ainvoke({"messages": [HumanMessage(question)]}, {"recursion_limit": 12})
    return str(state["messages"][-1].content)


if __name__ == "__main__":
    questions = [f"How many primes are below {limit}?" for limit in (10_000, 50_000)]
    print(*ags.run(agent, questions, llm=os.environ.get("AGENT_LLM")).outputs, sep="\n")

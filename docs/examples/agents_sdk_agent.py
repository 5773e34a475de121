"""An agent of the OpenAI Agents SDK under the scheduler.

agentsched run docs/examples/agents_sdk_agent.py:agent --inputs questions.txt
"""

import os

from agents import (
    Agent,
    ModelSettings,
    OpenAIChatCompletionsModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

import agentsched as ags
from agentsched import transport

set_tracing_disabled(True)  # Otherwise the SDK uploads each run to OpenAI.


@ags.tool(timeout_s=60)
def count_primes(limit: int) -> int:
    return sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(2, limit))


@function_tool
async def primes_below(limit: int) -> int:
    """Count the primes below a limit."""
    return await count_primes(limit)


client = AsyncOpenAI(api_key="unused", http_client=transport.async_client())
mathematician = Agent(
    name="mathematician",
    model=OpenAIChatCompletionsModel("agentsched", client),
    model_settings=ModelSettings(max_tokens=64),
    tools=[primes_below],
)


async def agent(question: str) -> str:
    result = await Runner.run(mathematician, question, max_turns=6)
    return str(result.final_output)


if __name__ == "__main__":
    questions = [f"How many primes are below {limit}?" for limit in (10_000, 50_000)]
    print(*ags.run(agent, questions, llm=os.environ.get("AGENT_LLM")).outputs, sep="\n")

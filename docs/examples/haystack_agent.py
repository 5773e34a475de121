"""A Haystack agent under the scheduler.

agentsched run docs/examples/haystack_agent.py:agent --inputs questions.txt
"""

import os

os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"  # Haystack reads it on import.

from haystack.components.agents import Agent
from haystack.components.generators.chat import OpenAIChatGenerator
from haystack.dataclasses import ChatMessage
from haystack.tools import tool
from haystack.utils import Secret

import agentsched as ags
from agentsched import transport


@ags.tool(timeout_s=60)
def count_primes(limit: int) -> int:
    return sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(2, limit))


@tool
async def primes_below(limit: int) -> int:
    """Count the primes below a limit."""
    return await count_primes(limit)


generator = OpenAIChatGenerator(
    model="agentsched",
    api_key=Secret.from_token("unused"),
    generation_kwargs={"max_tokens": 64},
    http_client_kwargs={"transport": transport.Transport()},
)
mathematician = Agent(chat_generator=generator, tools=[primes_below], max_agent_steps=6)


async def agent(question: str) -> str:
    result = await mathematician.run_async(messages=[ChatMessage.from_user(question)])
    return str(result["last_message"].text)


if __name__ == "__main__":
    questions = [f"How many primes are below {limit}?" for limit in (10_000, 50_000)]
    print(*ags.run(agent, questions, llm=os.environ.get("AGENT_LLM")).outputs, sep="\n")

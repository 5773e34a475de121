"""HTTP clients for the stock OpenAI client, so that a framework's LLM calls are scheduled and recorded.

    openai.AsyncOpenAI(http_client=agentsched.transport.async_client(), api_key="unused")

They open no connection: each chat completion becomes an LLM call of the agent that asks for it.
"""

from agentsched.transport._http import Transport, async_client, client

__all__ = ["Transport", "async_client", "client"]

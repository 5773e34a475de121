"""One LLM call and no tool: the GPU-heavy class of a mix."""

from typing import Annotated

import agentsched as ags
from agentsched.authoring import Workload

PROMPTS = (
    "Explain why the sky is blue to a ten-year-old.",
    "Write a short poem about a lighthouse in winter.",
    "Give me a plan for learning to run five kilometres.",
    "What is the difference between a process and a thread?",
    "Draft a polite email that moves a meeting to next week.",
    "How do I cook rice so that it does not stick?",
    "Tell a short story about a robot that keeps bees.",
    "Why do the tides rise twice a day?",
    "Suggest three things to do on a rainy weekend, with a reason for each.",
    "Write a Python function that checks whether a word is a palindrome.",
    "Explain compound interest with a small example.",
    "What should I pack for three days of hiking in the mountains?",
    "Describe how a vaccine trains the immune system.",
    "Compare travelling by train with travelling by plane.",
    "How did the printing press change Europe?",
    "Write a product description for a steel water bottle.",
    "How does a hash table find a key so quickly?",
    "My houseplant's leaves are turning yellow. What could be wrong?",
    "Summarise the water cycle in one paragraph.",
    "How should I prepare for my first job interview?",
    "Invent a board game for two players and explain its rules.",
    "What makes bread dough rise?",
    "Write a thank-you note to a neighbour who watered my garden.",
    "Explain the difference between weather and climate.",
    "Give me advice on sleeping better after a long flight.",
    "What happens between typing a web address and seeing the page?",
    "Describe a busy market using all five senses.",
    "Why do some birds migrate while others stay?",
    "List the steps for repairing a flat bicycle tyre.",
    "What are the arguments for and against working from home?",
    "Explain what a prime number is and why primes matter.",
    "Write the opening paragraph of a mystery set on a night train.",
    "How does a refrigerator keep food cold?",
    "Suggest a week of simple vegetarian dinners.",
    "Why does a queue grow so fast when a server is nearly always busy?",
    "Teach me a way to remember people's names.",
)


def load(*, max_tokens: Annotated[int, "the most tokens in an answer"] = 64) -> Workload:
    """Answer each prompt with one LLM call."""
    if max_tokens < 1:
        raise ags.InputError(f"--max-tokens must be at least 1, not {max_tokens}")

    async def chat(prompt: str) -> str:
        return await ags.generate(prompt, max_tokens=max_tokens)

    return Workload(
        agent=chat, inputs=list(PROMPTS), kind="gpu", tools=[], settings={"max_tokens": max_tokens}
    )

import asyncio

import pytest

import agentsched as ags
from agentsched.workloads import chat


def test_it_is_a_gpu_class_with_no_tools_and_distinct_prompts():
    workload = chat.load()
    assert (workload.kind, list(workload.tools)) == ("gpu", [])
    assert len(set(workload.inputs)) == len(workload.inputs) >= 32


def test_the_prompt_and_the_limit_reach_the_llm(monkeypatch):
    async def generate(prompt, *, max_tokens):
        return f"{max_tokens} tokens on {prompt}"

    monkeypatch.setattr(ags, "generate", generate)
    assert asyncio.run(chat.load(max_tokens=7).agent("{{ tea }}")) == "7 tokens on {{ tea }}"


def test_a_limit_of_zero_is_refused():
    with pytest.raises(ags.InputError, match="--max-tokens must be at least 1"):
        chat.load(max_tokens=0)

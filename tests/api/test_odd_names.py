"""A class or a tool whose name is not valid UTF-8 breaks no output."""

import asyncio

import pytest
from prometheus_client import CollectorRegistry, generate_latest

import agentsched as ags
from agentsched.cli.main import main
from agentsched.prometheus import Collector

NAME = "caf\udce9"


@ags.tool(name=NAME)
def echo(text):
    return text


@pytest.mark.usefixtures("cluster")
def test_the_scrape_the_report_and_a_replay(tmp_path):
    async def agent(text):
        await ags.generate(text, max_tokens=1)
        return await echo(text)

    async def scrape():
        async with ags.Runtime(llm="emulated", out=tmp_path / "out") as runtime:
            await runtime.submit(agent, "hello", name=NAME)
            await runtime.submit(agent, "hello", name="other")
            (registry := CollectorRegistry()).register(Collector(runtime))
            return generate_latest(registry).decode()

    metrics = asyncio.run(scrape())
    assert r'agentsched_requests_total{class="caf\\udce9",status="completed"} 1.0' in metrics
    assert r'agentsched_stage_calls_total{stage="caf\\udce9"} 2.0' in metrics
    assert "# TYPE agentsched_marked_requests_total counter" in metrics
    assert main(["report", str(tmp_path / "out")]) == 0
    assert (
        main(["simulate", str(tmp_path / "out"), "--policy", "auto", "--out", str(tmp_path / "again")]) == 0
    )
    assert main(["report", str(tmp_path / "again")]) == 0
    assert r"caf\udce9" in ags.simulate(tmp_path / "out").to_frame("classes")["class"].tolist()

"""mini-swe-agent's own agent, model and local environment, on a thread pool as in its batch runner.

Its argument is JSON. It runs the tasks once for each count in `workers`, and prints the runs as JSON.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel

JOB = json.loads(sys.argv[1])
CONFIG = get_config_from_spec("mini.yaml")


def model(**keywords: str) -> Any:
    settings = {
        "model_kwargs": CONFIG["model"]["model_kwargs"] | {"max_tokens": JOB["max_tokens"], **keywords}
    }
    return LitellmModel(
        model_name="openai/scripted", cost_tracking="ignore_errors", **CONFIG["model"] | settings
    )


def solve(task: str) -> dict[str, Any]:
    environment = LocalEnvironment(timeout=JOB["timeout_s"], **CONFIG["environment"])
    agent = DefaultAgent(model(), environment, **CONFIG["agent"])
    ending = agent.run(task)
    results = [message for message in agent.messages if message["role"] == "tool"]
    return {
        "status": ending["exit_status"],
        "outputs": [result["content"] for result in results],
        "timeouts": sum(result["extra"].get("exception_type") == "TimeoutExpired" for result in results),
    }


def run(workers: int) -> dict[str, Any]:
    before, start_s = os.times(), time.perf_counter()
    with ThreadPoolExecutor(workers) as pool:
        # The count comes first, so that no run finds the tasks of another in the model's prefix cache.
        tasks = list(pool.map(solve, [f"({workers:3}) {task}" for task in JOB["tasks"]]))
    makespan_s = time.perf_counter() - start_s
    return {"tasks": tasks, "makespan_s": makespan_s, "cpu_s": sum(os.times()[:4]) - sum(before[:4])}


# LiteLLM's first call imports for seconds. That call goes straight to the model, and is in no run.
model(api_base=JOB["model_url"]).query([{"role": "user", "content": "<run>true</run>"}])
print(json.dumps([run(workers) for workers in JOB["workers"]]))

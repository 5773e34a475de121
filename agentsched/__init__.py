"""A CPU-GPU co-scheduler for agentic LLM workloads.

The names below, and the modules `attention`, `authoring`, `prometheus` and `transport`, are public.
All else is private.
"""

import sys
from types import ModuleType

from agentsched.analysis.colors import policy_color
from agentsched.api.batch import run
from agentsched.api.llm import chat, emit, generate
from agentsched.api.result import Result
from agentsched.api.service import Runtime
from agentsched.api.simulation import simulate
from agentsched.core.errors import InputError, LlmError, Rejected, ToolError
from agentsched.features.power.governors import Activity, Governor
from agentsched.llm.messages import Reply, ToolCall
from agentsched.planning import plan
from agentsched.planning.result import Plan
from agentsched.policies.auto import Auto
from agentsched.policies.comb import Comb
from agentsched.policies.fcfs import Fcfs
from agentsched.policies.mas import Mas
from agentsched.policies.microbatch import Microbatch
from agentsched.policies.per_core import PerCore
from agentsched.runtime.nodes.mirror import local_path
from agentsched.runtime.tools import Tool, tool

__all__ = [
    "Activity",
    "Auto",
    "Comb",
    "Fcfs",
    "Governor",
    "InputError",
    "LlmError",
    "Mas",
    "Microbatch",
    "PerCore",
    "Plan",
    "Rejected",
    "Reply",
    "Result",
    "Runtime",
    "Tool",
    "ToolCall",
    "ToolError",
    "chat",
    "emit",
    "generate",
    "local_path",
    "plan",
    "policy_color",
    "run",
    "simulate",
    "tool",
]


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        # Importing the module `agentsched.run` would otherwise replace the function of that name.
        if name != "run" or not isinstance(value, ModuleType):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[object, ...]:
        """A script's tool takes along the modules that it names, and cloudpickle knows only plain ones."""
        return __import__, (__name__,)


sys.modules[__name__].__class__ = _Package

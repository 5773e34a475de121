"""The agent: one quick tool between two LLM calls."""

from typing import Annotated, Any

import agentsched as ags
from agentsched.authoring import Workload

from ..tool_loop import Action, LoopCall, Script, Scripted, ToolLoop, mode_notes
from .calculator import calculate, find_expressions
from .problems import PROBLEMS

calculator = ags.tool(calculate, name="calculator", idempotent=True, effects="none")

_SYSTEM = "Solve the problem. Use the calculator for all arithmetic, then answer in one sentence."
_ACTION = Action(
    "calculator",
    "Evaluate an arithmetic expression.",
    {"expression": "numbers, brackets and + - * / // % **"},
    calculator,
)


def load(
    *, max_tokens: Annotated[int, "the most tokens in an answer"] = 32, scripted: Scripted = True
) -> Workload:
    """Solve each word problem with a calculator."""
    if max_tokens < 1:
        raise ags.InputError(f"--max-tokens must be at least 1, not {max_tokens}")
    loop = ToolLoop(system=_SYSTEM, actions=[_ACTION], answer_tokens=max_tokens)

    async def toolformer(problem: str) -> dict[str, Any]:
        transcript = await loop.run(problem, _script(problem) if scripted else None)
        return transcript.as_dict()

    return Workload(
        agent=toolformer,
        inputs=list(PROBLEMS),
        kind="gpu",
        tools=[calculator],
        notes=mode_notes("toolformer", scripted),
        settings={"max_tokens": max_tokens, "scripted": scripted},
    )


def _script(problem: str) -> Script:
    expressions = [PROBLEMS[problem]] if problem in PROBLEMS else find_expressions(problem)
    if not expressions:
        raise ags.InputError(
            "no script exists for this problem: write out its arithmetic, such as 12 * (3 + 4), "
            "or use --no-scripted with a model that can call tools"
        )
    return [[LoopCall("calculator", {"expression": expression}) for expression in expressions]]

"""The multi-turn loop that the tool-using workloads share: ask the LLM, run the calls, repeat.

A capable model chooses the calls. Its mistakes and the tools' errors go back to it as tool results.

The small default model and the emulated GPU cannot choose, so they are given a script. Each turn is still an
LLM call on the conversation so far, about as long as the scripted calls, which then replace its reply.
A script cannot recover from a tool's error, so there the error fails the request.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import agentsched as ags

Scripted = Annotated[bool, "follow shipped scripts of tool calls, for an LLM that cannot choose its own"]
"""The type of a workload's keyword `scripted`."""

_BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class Action:
    """A tool as the model sees it. Every parameter is a required string, given here with its description."""

    name: str
    description: str
    parameters: Mapping[str, str]
    run: Callable[..., Awaitable[Any]]

    @property
    def schema(self) -> dict[str, Any]:
        properties = {name: {"type": "string", "description": text} for name, text in self.parameters.items()}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class LoopCall:
    """One call of a script."""

    name: str
    arguments: Mapping[str, str]


Script = Sequence[Sequence[LoopCall]]
"""The calls of each turn. One more turn follows them, for the answer."""


@dataclass(frozen=True)
class LoopResult:
    """A call's result, or its error. `arguments` is the model's own text if that was not JSON."""

    name: str
    arguments: Any
    result: Any = None
    error: str | None = None

    def as_dict(self) -> dict[str, Any]:
        ending = {"result": self.result} if self.error is None else {"error": self.error}
        return {"tool": self.name, "arguments": self.arguments, **ending}


@dataclass(frozen=True)
class Transcript:
    """The closing answer, and the calls in the order in which they were asked for."""

    answer: str
    outcomes: Sequence[LoopResult]
    scripted: bool

    def as_dict(self) -> dict[str, Any]:
        calls = [outcome.as_dict() for outcome in self.outcomes]
        return {"answer": self.answer, "calls": calls, "scripted": self.scripted}


@dataclass(frozen=True, kw_only=True)
class ToolLoop:
    """It keeps nothing between requests. The calls of one turn run in parallel.

    `answer_tokens` bounds the answer that closes a script, and `turn_tokens` each turn that the model drives.
    A model that answers with no text, or not in `max_turns` turns, fails its request.
    """

    system: str
    actions: Sequence[Action]
    answer_tokens: int = 32
    turn_tokens: int | None = None
    max_turns: int = 8

    async def run(self, task: str, script: Script | None = None) -> Transcript:
        """Work on `task`. With no script, the model chooses the calls."""
        messages = [{"role": "system", "content": self.system}, {"role": "user", "content": task}]
        return await (self._drive(messages) if script is None else self._follow(messages, script))

    async def _drive(self, messages: list[dict[str, Any]]) -> Transcript:
        outcomes: list[LoopResult] = []
        for turn in range(1, self.max_turns + 1):
            reply = await self._ask(messages, self.turn_tokens)
            if not reply.tool_calls:
                return Transcript(_answer(reply), outcomes, scripted=False)
            if turn < self.max_turns:
                outcomes += await _take_turn(messages, reply, self._try)
        raise ags.LlmError(f"the model was still calling tools after {self.max_turns} turns")

    async def _follow(self, messages: list[dict[str, Any]], script: Script) -> Transcript:
        outcomes: list[LoopResult] = []
        for turn, planned in enumerate(script):
            calls = tuple(
                ags.ToolCall(f"call_{turn}_{index}", call.name, _text(dict(call.arguments)))
                for index, call in enumerate(planned)
            )
            size = sum(len(f"{call.name}{call.arguments}".encode(errors="replace")) for call in calls)
            # Only the length of this reply matters, so reaching it is no cut.
            await self._ask(messages, size // _BYTES_PER_TOKEN + 1, tool_choice="none", ignore_eos=True)
            outcomes += await _take_turn(messages, ags.Reply("", "tool_calls", None, None, calls), self._call)
        reply = await self._ask(messages, self.answer_tokens, tool_choice="none")
        return Transcript(_answer(reply), outcomes, scripted=True)

    async def _ask(self, messages: list[dict[str, Any]], max_tokens: int | None, **params: Any) -> ags.Reply:
        tools = [action.schema for action in self.actions]
        return await ags.chat(messages, max_tokens=max_tokens, tools=tools, **params)

    async def _call(self, call: ags.ToolCall) -> LoopResult:
        action = next((action for action in self.actions if action.name == call.name), None)
        if action is None:
            known = ", ".join(action.name for action in self.actions)
            raise ValueError(f"there is no tool {call.name!r}; the tools are {known}")
        arguments = _parse(call.arguments)
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are not a JSON object")
        if set(arguments) != set(action.parameters) or not all(type(v) is str for v in arguments.values()):
            raise ValueError(f"{action.name} takes exactly these strings: {', '.join(action.parameters)}")
        return LoopResult(call.name, arguments, await action.run(**arguments))

    async def _try(self, call: ags.ToolCall) -> LoopResult:
        try:
            return await self._call(call)
        except Exception as error:  # Whatever a tool raises, the model may find another way.
            return LoopResult(call.name, _parse(call.arguments), error=str(error) or type(error).__name__)


def mode_notes(workload: str, scripted: bool) -> list[str]:
    """What a workload prints with its result to say that the model did not choose the calls."""
    note = f"{workload} is scripted: the LLM and the tools are really called, but a script chooses the tools."
    return [note] if scripted else []


async def _take_turn(
    messages: list[dict[str, Any]], reply: ags.Reply, run: Callable[[ags.ToolCall], Awaitable[LoopResult]]
) -> list[LoopResult]:
    """Run the reply's calls, and add it and their results to the conversation."""
    tasks = [asyncio.ensure_future(run(call)) for call in reply.tool_calls]
    try:
        outcomes = await asyncio.gather(*tasks)
    finally:
        # One failure must not leave its siblings running after the request has ended.
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    # Servers parse the history's arguments, and refuse the whole conversation if any are not an object.
    valid = tuple(
        call if isinstance(outcome.arguments, dict) else replace(call, arguments="{}")
        for call, outcome in zip(reply.tool_calls, outcomes, strict=True)
    )
    messages.append(replace(reply, tool_calls=valid).message)
    for call, outcome in zip(valid, outcomes, strict=True):
        content = _text(outcome.result) if outcome.error is None else f"Error: {outcome.error}"
        messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
    return outcomes


def _answer(reply: ags.Reply) -> str:
    if not reply.text.strip():
        raise ags.LlmError(f"the model gave no answer: {reply.refusal or 'its reply has no text'}")
    return reply.text


def _parse(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

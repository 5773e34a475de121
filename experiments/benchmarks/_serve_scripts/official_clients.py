"""An agent loop on an official client: `official_clients.py API TASK...`. Prints every reply as JSON.

The first task streams its replies, the second does not, and so on.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

SCHEMA = {
    "type": "object",
    "properties": {"command": {"type": "string"}},
    "required": ["command"],
    "additionalProperties": False,
}


def shell(arguments: Any) -> str:
    return subprocess.run(arguments["command"], shell=True, capture_output=True, text=True).stdout


def chat(messages: list[Any], streamed: bool) -> Iterator[Any]:
    from openai import OpenAI

    api = OpenAI().chat.completions
    tool = {"type": "function", "function": {"name": "bash", "parameters": SCHEMA}}
    request: dict[str, Any] = {"model": "scripted", "messages": messages, "tools": [tool]}
    while True:
        if streamed:
            with api.stream(**request) as stream:
                reply: Any = stream.get_final_completion()
        else:
            reply = api.create(**request)
        yield reply
        message = reply.choices[0].message
        if not message.tool_calls:
            return
        output = shell(json.loads((call := message.tool_calls[0]).function.arguments))
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": output}]


def responses(messages: list[Any], streamed: bool) -> Iterator[Any]:
    from openai import OpenAI

    api = OpenAI().responses
    tool = {"type": "function", "name": "bash", "parameters": SCHEMA}
    request: dict[str, Any] = {"model": "scripted", "input": messages, "tools": [tool]}
    while True:
        if streamed:
            with api.stream(**request) as stream:
                reply: Any = stream.get_final_response()
        else:
            reply = api.create(**request)
        yield reply
        if (call := reply.output[-1]).type != "function_call":
            return
        output = shell(json.loads(call.arguments))
        messages += [
            *reply.output,
            {"type": "function_call_output", "call_id": call.call_id, "output": output},
        ]


def anthropic_messages(messages: list[Any], streamed: bool) -> Iterator[Any]:
    from anthropic import Anthropic

    api = Anthropic().messages
    tool = {"name": "bash", "input_schema": SCHEMA}
    request = {"model": "scripted", "max_tokens": 64, "messages": messages, "tools": [tool]}
    while True:
        if streamed:
            with api.stream(**request) as stream:
                reply = stream.get_final_message()
        else:
            reply = api.create(**request)
        yield reply
        if (call := reply.content[-1]).type != "tool_use":
            return
        result = {"type": "tool_result", "tool_use_id": call.id, "content": shell(call.input)}
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]


LOOPS = {"chat": chat, "responses": responses, "messages": anthropic_messages}
for number, task in enumerate(sys.argv[2:]):
    for reply in LOOPS[sys.argv[1]]([{"role": "user", "content": task}], number % 2 == 0):
        print(reply.model_dump_json(warnings=False))

"""One reply in each API that `serve` relays: as a JSON body, and as the events of a stream."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Json = dict[str, Any]


class Answer(NamedTuple):
    """`tool` is the name of the tool to call with `arguments`, if there is one. `turn` makes ids differ."""

    model: str
    turn: int
    text: str
    tool: str | None
    arguments: Json
    input_tokens: int
    output_tokens: int
    cached_tokens: int


def _event(data: Json) -> bytes:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n".encode()


def _chat_body(answer: Answer) -> Json:
    message: Json = {"role": "assistant", "content": answer.text}
    if answer.tool:
        function = {"name": answer.tool, "arguments": json.dumps(answer.arguments)}
        message["tool_calls"] = [{"id": f"call_{answer.turn}", "type": "function", "function": function}]
    return {
        "id": f"chatcmpl-{answer.turn}",
        "object": "chat.completion",
        "created": 0,
        "model": answer.model,
        "choices": [
            {"index": 0, "message": message, "finish_reason": "tool_calls" if answer.tool else "stop"}
        ],
        "usage": {
            "prompt_tokens": answer.input_tokens,
            "completion_tokens": answer.output_tokens,
            "total_tokens": answer.input_tokens + answer.output_tokens,
            "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
        },
    }


def _chat_stream(answer: Answer) -> Iterator[bytes]:
    body = _chat_body(answer)
    (choice,), usage = body.pop("choices"), body.pop("usage")
    body["object"] = "chat.completion.chunk"
    deltas: list[Json] = [{"role": "assistant"}, {"content": answer.text}]
    deltas += [{"tool_calls": [{"index": 0, **call}]} for call in choice["message"].get("tool_calls", ())]
    for delta in deltas:
        yield _event(body | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
    yield _event(body | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]})
    yield _event(body | {"choices": [], "usage": usage})
    yield b"data: [DONE]\n\n"


def _responses_body(answer: Answer) -> Json:
    content = [{"type": "output_text", "text": answer.text, "annotations": []}]
    output: list[Json] = [
        {"type": "message", "id": f"msg_{answer.turn}", "role": "assistant", "content": content}
    ]
    if answer.tool:
        ids = {"id": f"fc_{answer.turn}", "call_id": f"call_{answer.turn}"}
        output.append(
            {"type": "function_call", **ids, "name": answer.tool, "arguments": json.dumps(answer.arguments)}
        )
    return {
        "id": f"resp_{answer.turn}",
        "object": "response",
        "created_at": 0,
        "model": answer.model,
        "status": "completed",
        "output": [item | {"status": "completed"} for item in output],
        "usage": {
            "input_tokens": answer.input_tokens,
            "input_tokens_details": {"cached_tokens": answer.cached_tokens},
            "output_tokens": answer.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.input_tokens + answer.output_tokens,
        },
    }


def _responses_stream(answer: Answer) -> Iterator[bytes]:
    body = _responses_body(answer)
    begun: Json = body | {"status": "in_progress", "output": [], "usage": None}
    events: list[tuple[str, Json]] = [("created", {"response": begun})]
    for index, item in enumerate(body["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            place["content_index"] = 0
            events += [
                ("output_item.added", place | {"item": item | {"content": []}}),
                ("content_part.added", place | {"part": item["content"][0] | {"text": ""}}),
                ("output_text.delta", place | {"delta": answer.text, "logprobs": []}),
            ]
        else:
            events += [
                ("output_item.added", place | {"item": item | {"arguments": ""}}),
                ("function_call_arguments.delta", place | {"delta": item["arguments"]}),
            ]
        events.append(("output_item.done", place | {"item": item}))
    for number, (name, data) in enumerate([*events, ("completed", {"response": body})]):
        yield _event({"type": f"response.{name}", "sequence_number": number, **data})


def _messages_body(answer: Answer) -> Json:
    content: list[Json] = [{"type": "text", "text": answer.text}]
    if answer.tool:
        content.append(
            {"type": "tool_use", "id": f"toolu_{answer.turn}", "name": answer.tool, "input": answer.arguments}
        )
    return {
        "id": f"msg_{answer.turn}",
        "type": "message",
        "role": "assistant",
        "model": answer.model,
        "content": content,
        "stop_reason": "tool_use" if answer.tool else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": answer.input_tokens - answer.cached_tokens,
            "cache_read_input_tokens": answer.cached_tokens,
            "output_tokens": answer.output_tokens,
        },
    }


def _messages_stream(answer: Answer) -> Iterator[bytes]:
    body = _messages_body(answer)
    begun: Json = body | {"content": [], "stop_reason": None, "usage": body["usage"] | {"output_tokens": 1}}
    yield _event({"type": "message_start", "message": begun})
    for index, block in enumerate(body["content"]):
        if block["type"] == "text":
            empty, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            empty = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield _event({"type": "content_block_start", "index": index, "content_block": empty})
        yield _event({"type": "content_block_delta", "index": index, "delta": delta})
        yield _event({"type": "content_block_stop", "index": index})
    ending = {"stop_reason": body["stop_reason"], "stop_sequence": None}
    yield _event({"type": "message_delta", "delta": ending, "usage": {"output_tokens": answer.output_tokens}})
    yield _event({"type": "message_stop"})


ROUTES: dict[str, tuple[Callable[[Answer], Json], Callable[[Answer], Iterator[bytes]]]] = {
    "/v1/chat/completions": (_chat_body, _chat_stream),
    "/v1/responses": (_responses_body, _responses_stream),
    "/v1/messages": (_messages_body, _messages_stream),
}

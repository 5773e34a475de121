"""Parse OpenTelemetry spans from JSON: the Python SDK's two forms, and OTLP."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from agentsched.formats.cells import shown
from agentsched.formats.json_values import Entry
from agentsched.scenario.demand import LlmDemand

LLM_OPERATIONS = ("call_llm", "chat", "text_completion", "generate_content")
TOOL_OPERATION = "execute_tool"

_INPUT = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens")
_OUTPUT = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens")
_START = ("start_time", "startTimeUnixNano")
_END = ("end_time", "endTimeUnixNano")


@dataclass(eq=False, slots=True)
class TraceSpan:
    """`tool` names a tool span's tool. `call` is an LLM span's demand, if it has token counts."""

    where: str
    trace_id: str | None
    id: str | None
    parent_id: str | None
    start_ns: int
    end_ns: int
    role: Literal["llm", "tool", "other"] = "other"
    tool: str = ""
    call: LlmDemand | None = None
    children: list["TraceSpan"] = field(default_factory=list)


def recognises(entry: Entry) -> bool:
    if entry.get("resourceSpans", "batches", "spans", "startTimeUnixNano") is not None:
        return True
    return entry.get("start_time") is not None and entry.get("context", "attributes", "span_id") is not None


def spans_in(entry: Entry) -> Iterator[TraceSpan]:
    """The spans of an OTLP export, of an object with `spans`, or the one span that `entry` is."""
    for level in (("resourceSpans", "batches"), ("scopeSpans", "instrumentationLibrarySpans"), ("spans",)):
        if entry.get(*level) is not None:
            for child in entry.children(*level):
                yield from spans_in(child)
            return
    # OTLP omits empty lists, so a resource or a scope may have no spans key.
    if entry.fields.keys() - {"resource", "scope", "schemaUrl", "instrumentationLibrary"}:
        yield _span(entry)


def _span(entry: Entry) -> TraceSpan:
    context, parent = entry.child("context"), entry.get("parent_id", "parentSpanId", "parent")
    span = TraceSpan(
        entry.where,
        _id(context.get("trace_id") or entry.get("traceId")),
        _id(context.get("span_id") or entry.get("spanId")),
        _id(entry.child("parent").get("span_id") if isinstance(parent, dict) else parent),
        _time_ns(entry, _START),
        _time_ns(entry, _END),
    )
    if span.end_ns < span.start_ns:
        raise entry.error("the span ends before it starts")
    attributes = _attributes(entry)
    name = entry.get("name")
    first_word, _, rest = " ".join(name.split() if isinstance(name, str) else ()).partition(" ")
    stated = attributes.get("gen_ai.operation.name")
    operation = (stated if isinstance(stated, str) else first_word).strip().lower()
    has_usage = attributes.get(*_INPUT) is not None and attributes.get(*_OUTPUT) is not None
    if operation == TOOL_OPERATION:
        tool = attributes.get("gen_ai.tool.name")
        span.role, span.tool = "tool", (tool if isinstance(tool, str) else rest) or "tool"
    # Instrumentation older than the operation name gives only the token counts.
    elif operation in LLM_OPERATIONS or (stated is None and has_usage):
        span.role = "llm"
        span.call = LlmDemand(attributes.count(*_INPUT), attributes.count(*_OUTPUT)) if has_usage else None
    return span


def _attributes(entry: Entry) -> Entry:
    if not isinstance(entry.get("attributes"), list):
        return entry.child("attributes")
    # OTLP wraps each value in an object whose one key names its type.
    pairs = ((pair.get("key"), pair.get("value")) for pair in entry.children("attributes"))
    return Entry(entry.where, {key: _unwrapped(value) for key, value in pairs if isinstance(key, str)})


def _unwrapped(value: Any) -> Any:
    return next(iter(value.values()), None) if isinstance(value, dict) else value


def _id(value: Any) -> str | None:
    """Normalise an id that is given as a number, or in hexadecimal with or without 0x."""
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        value = f"{int(value):x}"
    if not isinstance(value, str):
        return None
    if all(digit in "0123456789abcdefx" for digit in value.lower()):
        value = value.lower().removeprefix("0x").lstrip("0")
    return value or None


def _time_ns(entry: Entry, names: tuple[str, ...]) -> int:
    value = entry.get(*names)
    if not isinstance(value, str) or value.lstrip("-").isdecimal():
        checked = entry.amount(*names)
        # A float is too coarse for nanoseconds since 1970.
        return int(value) if isinstance(value, int) or len(str(value)) <= 21 else int(checked)
    try:
        moment = datetime.fromisoformat(value)
    except ValueError:
        cause = f"{names[0]} must be nanoseconds or an ISO 8601 time, not {shown(value)}"
        raise entry.error(cause) from None
    since_1970 = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
    return since_1970 // timedelta(microseconds=1) * 1000

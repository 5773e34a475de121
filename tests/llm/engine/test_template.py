import pytest

from agentsched.core.errors import LlmError
from agentsched.llm.engine.template import encode
from agentsched.llm.messages import Reply, ToolCall

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds numbers."}}]
TALK = [
    {"role": "user", "content": [{"type": "text", "text": "Sum {{ it }}"}]},
    Reply("", "tool_calls", 1, 1, (ToolCall("c1", "add", '{"a": 41}'),)).message,
    {"role": "tool", "tool_call_id": "c1", "content": "42"},
]


def render(tokenizer, messages, tools=()):
    return tokenizer.decode(encode(tokenizer, messages, tools))


def test_a_template_without_tools_still_shows_them(tokenizer):
    text = render(tokenizer, TALK, TOOLS)
    for part in ("Adds numbers.", "Sum {{ it }}", '<tool_call>{"name": "add", "arguments": {"a": 41}}', "42"):
        assert part in text


def test_a_template_with_tools_gets_them_as_objects(tokenizer, monkeypatch):
    template = "{{ tools[0].function.name }} {{ messages[1].tool_calls[0].function.arguments.a }}"
    monkeypatch.setattr(tokenizer, "chat_template", template)
    assert render(tokenizer, TALK, TOOLS) == "add 41"


def test_a_base_model(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", None)
    user = {"role": "user", "content": "Once"}
    assert render(tokenizer, [user]) == "Once"
    talk = [{"role": "developer", "content": "Rhyme."}, user]
    assert render(tokenizer, talk) == "System: Rhyme.\n\nUser: Once\n\nAssistant:"


def test_a_template_that_refuses(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", "{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(LlmError, match="Roles must alternate"):
        render(tokenizer, TALK)


@pytest.mark.parametrize(
    ("messages", "tools", "cause"),
    [
        ([], (), "at least one"),
        (["hi"], (), "message 0"),
        ([{"role": "robot", "content": "hi"}], (), "role"),
        ([{"role": "user"}], (), "content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], (), "text parts"),
        ([{"role": "user", "content": "\ud800"}], (), "surrogate"),
        ([{"role": "assistant", "tool_calls": [{}]}], (), "function name"),
        (TALK, [{"name": "add"}], "tools must"),
    ],
)
def test_malformed_input(tokenizer, messages, tools, cause):
    with pytest.raises(LlmError, match=cause):
        encode(tokenizer, messages, tools)

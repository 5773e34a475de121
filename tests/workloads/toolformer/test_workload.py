import pytest

import agentsched as ags
from agentsched.workloads import toolformer

# Model-labelled: worked out from each problem's words, in the order of the problems.
ANSWERS = """
336 84 91 7655 23.5 266 259200 78 2315.25 4 27 185 46.4 76800 29 38 112 1050 25.4 153 2 728 600 45 -12
685 3.36 31375 4.5 15 260 28.4 224 115.5 20736 72
"""


def results(output):
    return [call["result"] for call in output["calls"]]


def test_every_problem_is_solved_between_two_llm_calls(cluster):
    workload = toolformer.load()
    own = ["What is 1,200 * (3 + 4), and 2^10?", "How many legs have three spiders?", "What is 1 / 0?"]
    result = ags.run(
        workload.agent, [*workload.inputs, *own], llm="emulated", policy=ags.Fcfs(), max_workers=1
    )

    *shipped, found, _, _ = result.outputs
    assert len(set(workload.inputs)) >= 32
    assert [results(output) for output in shipped] == [[float(answer)] for answer in ANSWERS.split()]
    assert all(output["scripted"] and output["answer"] for output in shipped)
    assert results(found) == [8400, 1024]
    errors = {request.input: request.error for request in result.requests if request.error}
    assert set(errors) == set(own[1:])
    assert "no script exists" in errors[own[1]]
    assert "division by zero" in errors[own[2]]
    steps = sorted((span for span in result.spans if span.request == 0), key=lambda span: span.start_s)
    assert [span.kind == "tool" for span in steps if span.kind != "prefill"] == [False, True, False]


def test_a_capable_model_needs_no_script_and_hears_of_its_mistake(cluster, monkeypatch):
    async def chat(messages, **_):
        last = messages[-1]
        if last["role"] == "tool" and not last["content"].startswith("Error"):
            return ags.Reply(f"They have {last['content']}.", "stop", 1, 1)
        expression = "3 * 8" if "only numbers" in last["content"] else "3 * legs"
        call = ags.ToolCall("a", "calculator", f'{{"expression": "{expression}"}}')
        return ags.Reply("", "tool_calls", 1, 1, (call,))

    monkeypatch.setattr(ags, "chat", chat)
    agent = toolformer.load(scripted=False).agent
    [output] = ags.run(agent, ["How many legs have three spiders?"], llm="emulated").outputs
    assert (output["answer"], output["scripted"], len(output["calls"])) == ("They have 24.", False, 2)


@pytest.mark.parametrize("scripted", [True, False])
def test_it_says_whether_it_is_scripted(scripted):
    workload = toolformer.load(scripted=scripted)
    assert workload.settings["scripted"] is scripted
    assert any("scripted" in note for note in workload.notes) is scripted


def test_a_limit_of_zero_is_refused():
    with pytest.raises(ags.InputError, match="--max-tokens must be at least 1"):
        toolformer.load(max_tokens=0)

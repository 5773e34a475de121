"""A trace in which each request is one LLM call."""

from collections.abc import Sequence

from agentsched.scenario.demand import LlmDemand, Program, Trace


def at_least_one_token(call: LlmDemand) -> LlmDemand:
    """An engine cannot run an empty prompt, and the step that reads a prompt always gives a token."""
    return call._replace(input_tokens=call.input_tokens or 1, output_tokens=call.output_tokens or 1)


def empty_note(count: int) -> str:
    return f"{count:,} LLM call(s) with 0 input or output tokens were given 1."


def trace_of_calls(
    name: str, times_s: Sequence[float], calls: Sequence[LlmDemand], notes: Sequence[str]
) -> Trace:
    """Sort the calls by time, keeping the order of ties, and start the clock at the first."""
    notes = list(notes)
    if (ordered_s := sorted(times_s)) != list(times_s):
        calls = [calls[row] for row in sorted(range(len(calls)), key=times_s.__getitem__)]
        notes.append("The rows were not in order of arrival, and were sorted.")
    if empty := sum(1 for call in calls if not (call.input_tokens and call.output_tokens)):
        calls = list(map(at_least_one_token, calls))
        notes.append(empty_note(empty))
    programs = [Program("chat", "gpu", (call,)) for call in calls]
    zero_s = ordered_s[0]
    return Trace(name, programs, [time_s - zero_s for time_s in ordered_s] if zero_s else ordered_s, notes)

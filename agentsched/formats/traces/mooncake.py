"""The Mooncake traces: JSON lines with a time in milliseconds, token counts and the prompt's blocks."""

from collections.abc import Iterable

from agentsched.formats.json_values import Entry
from agentsched.formats.traces.blocks import BlockNumbers, numbered, recorded_ids
from agentsched.formats.traces.single_calls import trace_of_calls
from agentsched.scenario.demand import LlmDemand, Trace

BLOCK_TOKENS = 512


def recognises(entry: Entry) -> bool:
    return entry.get("input_length", "output_length") is not None


def read(entries: Iterable[Entry]) -> Trace:
    scope = BlockNumbers().scope()
    times_s, calls = [], []
    misfits = 0
    for entry in entries:
        times_s.append(entry.amount("timestamp") / 1000)
        tokens, ids = entry.count("input_length"), recorded_ids(entry)
        needed = -(-tokens // BLOCK_TOKENS)
        misfits += bool(ids) and not tokens // BLOCK_TOKENS <= len(ids) <= needed
        blocks = numbered(ids[:needed], scope)
        calls.append(LlmDemand(tokens, entry.count("output_length"), blocks, BLOCK_TOKENS if blocks else 0))
    note = (
        f"In {misfits:,} row(s), hash_ids do not match input_length at {BLOCK_TOKENS} tokens a block. "
        "Ids past the end of a prompt were left out, and tokens with no id are never cached."
    )
    return trace_of_calls("mooncake", times_s, calls, [note] if misfits else [])

import pytest

from agentsched.core.errors import InputError


def row(timestamp, tokens, ids):
    return {"timestamp": timestamp, "input_length": tokens, "output_length": 5, "hash_ids": ids}


def test_milliseconds_and_shared_prefixes(read):
    trace = read(row(1000, 1024, [70, 2**63]), row(3500, 600, [70.0, 9]), row(3500, 9, None))
    first, second, third = (program.steps[0] for program in trace.programs)
    assert (trace.format, trace.arrivals_s, trace.notes) == ("mooncake", [0, 2.5, 2.5], ())
    assert (first.input_tokens, first.output_tokens, first.block_tokens) == (1024, 5, 512)
    assert first.blocks[0] == second.blocks[0]
    assert first.blocks[1] != second.blocks[1]
    assert not third.blocks


def test_ids_past_the_prompt_are_reported(read):
    trace = read(row(0, 100, [1, 2, 3]))
    assert len(trace.programs[0].steps[0].blocks) == 1
    assert "do not match" in trace.notes[0]


def test_a_bad_id_names_its_line(read):
    with pytest.raises(InputError, match="line 2: hash_ids"):
        read(row(0, 1, [1]), row(0, 1, [[1]]))

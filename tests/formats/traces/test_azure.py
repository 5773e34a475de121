import pytest

from agentsched.core.errors import InputError
from agentsched.scenario.demand import LlmDemand, Program

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"


@pytest.mark.parametrize(
    ("later", "earlier"),
    [
        ("2023-11-16 18:15:48.1805900", "2023-11-16 18:15:46.6805900"),
        ("11.5", "10"),
        ("1700000001.5", "1700000000"),
        ("1700000001500", "1700000000000"),
    ],
)
def test_rows_become_calls_in_order_of_arrival(read, later, earlier):
    trace = read(HEADER, f"{later},30,4", f"{earlier},10,2")
    assert (trace.format, trace.arrivals_s) == ("azure", [0, 1.5])
    assert trace.programs == [Program("chat", "gpu", (LlmDemand(*n),)) for n in [(10, 2), (30, 4)]]
    assert "sorted" in trace.notes[-1]


def test_an_empty_reply_is_kept_and_reported(read):
    trace = read(HEADER, "2023-11-16 18:15:46,10,0")
    assert trace.programs[0].steps == (LlmDemand(10, 1),)
    assert "0 input or output tokens" in trace.notes[0]


def test_lost_seconds_are_reported(read):
    assert "whole minutes" in read(HEADER, *["11/16/2023 18:15,1,1"] * 2).notes[0]


def test_a_spreadsheets_day_numbers_are_not_taken_for_seconds(read):
    with pytest.raises(InputError, match=r"line 2: .* days"):
        read(HEADER, "45246.76096,1,1", "45246.76101,1,1")

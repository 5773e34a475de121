import pytest

from agentsched.core.errors import InputError
from agentsched.formats.json_values import is_json, parse_objects
from agentsched.formats.request_log import LoggedRequest, find_log_table, from_entries, from_table

LINES = """\
{"input_toks": 7, "output_toks": 2, "arrival_time": 1, "queued_ts": 102.5}
{"input_toks": 9, "output_toks": 3, "arrival_time": 2, "queued_ts": 100, "last_token_ts": 104}
"""
TABLE = "Input toks;Output toks;Queued ts;Last token ts\n7;2;102,5;\n9;3;100;104\n"


def read_request_log(path):
    text = path.read_text()
    return (
        from_entries(path, parse_objects(path, text))
        if is_json(text)
        else from_table(find_log_table(path, text))
    )


@pytest.mark.parametrize("text", [LINES, TABLE])
def test_requests_are_sorted_and_timed_from_the_first_arrival(tmp_path, text):
    (path := tmp_path / "log").write_text(text)
    log = read_request_log(path)
    assert log.requests == [LoggedRequest(9, 3, 0, last_token_s=4), LoggedRequest(7, 2, 2.5)]
    assert "sorted" in log.notes[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LINES.replace("104", "99"), r"line 2: last_token_ts 99\.0 is before queued_ts"),
        (TABLE.replace("104", "99"), "line 3: last_token_ts"),
        (LINES.replace("queued_ts", "other"), "line 1: queued_ts is missing"),
        ("[]", "no requests"),
    ],
)
def test_bad_logs_are_refused(tmp_path, text, cause):
    (path := tmp_path / "log").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_request_log(path)

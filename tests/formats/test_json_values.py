import pytest

from agentsched.core.errors import InputError
from agentsched.formats.json_values import Entry, parse_objects


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ('{"n": 1}\n\n{"n": 2}', [1, 3]),
        ('```json\n{"n": 1}\n{"n": 2}\n```', [2, 3]),
        ('[\n{"N": "1"},\n{"n": 2.0}\n]', [2, 3]),
        ('# made by hand\n{\n"n": 1\n}\n\ufeff{"n": 2}', [2, 5]),
    ],
)
def test_objects_know_their_lines(text, lines):
    entries = list(parse_objects("f", text))
    assert [entry.count("n") for entry in entries] == [1, 2]
    assert [entry.where for entry in entries] == [f"f, line {line}" for line in lines]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{}\n{"n": }\n{}', "line 2: not valid JSON"),
        ('{}\n{"n": 1', "line 2: the file ends"),
        ("[{},\n{}", "ends inside a list"),
        ("{}\n7", "line 2: expected a JSON object"),
        pytest.param('{"n":' * 101 + "1" + "}" * 101, "limit of 100 levels", id="deep"),
        pytest.param('{"n":' + "[" * 100_000, "limit of 100 levels", id="very deep"),
        pytest.param('{"n":' + "9" * 5000 + "}", "too many digits", id="long"),
    ],
)
def test_damage_is_named(text, cause):
    with pytest.raises(InputError, match=cause):
        list(parse_objects("f", text))


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), True, "x", "1,234", [1], 10**30, None])
def test_a_field_that_is_no_amount_is_refused(value):
    with pytest.raises(InputError, match=r"^here: n "):
        Entry("here", {"n": value}).amount("n")

import math
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import agentsched as ags
from agentsched.workloads.toolformer.calculator import calculate, find_expressions


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        (" 2 + 3 * 4 ", 14),
        ("0.1 + 0.2", 0.3),
        ("1 / 3 * 3", 1),
        ("-2 ** 2", -4),
        ("2 * 3^2", 18),
        ("2 ** -2", 0.25),
        ("81 ** 0.5", 9.0),
        ("-7 // 2", -4),
        ("7.5 % 2", 1.5),
        ("2 ** 100", 1267650600228229401496703205376),
        ("1,234,567 + 1e3", 1235567),
        ("6 \N{MULTIPLICATION SIGN} 7 \N{DIVISION SIGN} 2 \N{MINUS SIGN} 1", 20),
    ],
)
def test_known_values(expression, value):
    result = calculate(expression)
    assert (result, type(result)) == (value, type(value))


def test_a_long_fraction_is_rounded_rather_than_refused():
    assert calculate("(1 + 1 / 1000) ** 1000") == pytest.approx(2.7169239322)


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("", "not an arithmetic expression"),
        ("2 +", "not an arithmetic expression"),
        ("1\0", "not an arithmetic expression"),
        ("(" * 240 + "1" + ")" * 240, "not an arithmetic expression"),
        *[(text, "only numbers") for text in ("abs(1)", "x", "'a' * 9", "True + 1", "1 << 9", "2j", "1,5")],
        *[(text, "division by zero") for text in ("1 / 0", "1 % 0", "1 // 0", "0 ** -1")],
        *[(text, "value is beyond") for text in ("1e999", "10 ** 101", "1e99 ** 999", "1e60 * 1e60")],
        ("9 ** 9 ** 9", "exponent is beyond"),
        ("(-8) ** 0.5", "not real"),
        ("-" * 60 + "1", "deep"),
        ("1" * 501, "longer than"),
    ],
)
def test_what_is_refused_says_why(expression, reason):
    with pytest.raises(ags.InputError, match=reason):
        calculate(expression)


@given(
    st.recursive(
        st.sampled_from(["0", "1", "-3", "0.5", "999", "1e99", "1e-300"]),
        lambda part: st.builds("({}) {} ({})".format, part, st.sampled_from(["**", "//", *"+-*/%"]), part),
    )
)
def test_any_arithmetic_gives_a_finite_number_or_a_reason(expression):
    with suppress(ags.InputError):
        assert math.isfinite(calculate(expression))


@pytest.mark.parametrize(
    ("text", "expressions"),
    [
        ("What is 12 * (3 + 4)?", ["12 * (3 + 4)"]),
        ("Work out -1.5e3/4.", ["-1.5e3/4"]),
        ("2+2", ["2+2"]),
        ("Is 1,000 - 1 more than 30 * 30, or is 30 * 30 more?", ["1,000 - 1", "30 * 30"]),
        ("I have 3 apples and 4 pears.", []),
        ("What is sqrt(16) + 2?", []),
        ("Solve x + 2 * 3 = 9", []),
        ("Simplify 2 + 3x", []),
        ("What is 2 + 3!", []),
        ("What is 1,5 + 2?", []),
        ("Open 9:30-11", []),
    ],
)
def test_only_whole_expressions_are_found(text, expressions):
    assert find_expressions(text) == expressions

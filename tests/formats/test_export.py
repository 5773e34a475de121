import csv

import pytest

from agentsched.formats.export import write_csv


def cells(path, delimiter=","):
    with path.open(newline="", encoding="utf-8") as file:
        return [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\t=A1", "a;=A1", "a\r=A1"])
def test_text_never_becomes_a_formula(tmp_path, text, delimiter):
    write_csv(path := tmp_path / "a.csv", [text], [[text]])
    assert not [cell for cell in cells(path, delimiter) if cell.strip().startswith(tuple("=+-@"))]


def test_numbers_and_plain_text_are_unchanged(tmp_path):
    write_csv(path := tmp_path / "a.csv", ["café, b; -3 s"], [[-1, -0.12345678, "-2.5", None]])
    assert cells(path) == ["café, b; -3 s", "-1", "-0.123457", "-2.5", ""]

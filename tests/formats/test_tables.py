import pytest

from agentsched.core.errors import InputError
from agentsched.formats import tables
from agentsched.formats.tables import read_table


@pytest.fixture
def table(tmp_path):
    def read(text, optional=()):
        path = tmp_path / "t.csv"
        path.write_text(text, encoding="utf-8")
        return read_table(path, ["tokens", "tpot_ms"], optional)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "tokens,tpot_ms\n1024,12.5\n8,1234.25\n",
        "Sweep of tokens\n\n Tokens , TPOT (ms) \n\n1024, 12.5\n,\n8, 1234.25",
        "sep=;\ntokens;tpot_ms\n1.024;12,5\n8;1.234,25\n",
        'note,tpot_ms,tokens\n"a,\nb","12.5","1,024"\nc,"1,234.25",8.0,\n',
        "tokens\ttpot ms\n1\u00a0024\t12,500\n8\t1234,25\n",
    ],
)
def test_spellings_give_the_same_values(table, text):
    read = table(text)
    assert (read.counts("tokens"), read.amounts("tpot_ms")) == ([1024, 8], [12.5, 1234.25])


@pytest.mark.parametrize("cell", ["-1", "nan", "inf", "1e999", "", "12 ms", "1.2.3"])
def test_a_bad_number_names_its_line(table, cell):
    with pytest.raises(InputError, match=r"t\.csv, line 5: tpot_ms must be a finite number"):
        table(f"title\ntokens,tpot_ms\n1,2\n\n1,{cell}\n").amounts("tpot_ms")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tokens;tpot_ms\n1;1,234\n", "line 2: tpot_ms '1,234' could be 1.234 or 1234"),
        ("tokens;tpot_ms\n1;1.234\n", "could be 1.234 or 1234"),
        ("tokens,tpot_ms\n1,12,5\n", "line 2: 3 cells under a header of 2"),
        ("tokens,tpot_ms\n1.5,2\n", "line 2: tokens must be a whole number"),
        ("tokens,tpot_ms,Tokens\n1,2,3\n", "line 1: 2 columns stand for tokens"),
        ("\ntokens,ttft_ms\n1,2\n", "line 2: the header has no column tpot_ms"),
        ("tokens,tpot_ms\n\n", "no rows"),
        ('tokens,tpot_ms,note\n1,2,"open\n3,4,x\n', "line 2: a quote opens"),
        ("", "no header"),
    ],
)
def test_doubtful_tables_are_refused(table, text, cause):
    with pytest.raises(InputError, match=cause):
        read = table(text)
        read.counts("tokens")
        read.amounts("tpot_ms")


def test_another_column_settles_the_decimal_mark(table):
    assert table("tokens;tpot_ms;x\n1;1,234;0,5\n", ["x"]).amounts("tpot_ms") == [1.234]


def test_optional_columns_may_be_absent_or_have_holes(table):
    read = table("tokens,tpot_ms,x\n1,2\n1,2,3\n", ["x", "y"])
    assert (read.optional_amounts("x"), read.optional_amounts("y")) == ([None, 3], [None, None])


def test_rows_that_are_not_data_are_reported(table):
    read = table("tokens,tpot_ms\n1,2\ntokens,tpot_ms\n3,4\n# end\nTotal,6\n")
    assert read.counts("tokens") == [1, 3]
    assert "Left out 3 " in read.notes[0]


def test_the_row_limit(table, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="limit of 2 rows"):
        table("tokens,tpot_ms\n" + "1,2\n" * 3)

import pytest

from agentsched.formats.dates import BadDate, elapsed_s


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-31 23:59:59.5000000", "2024-02-01 00:00:01"],
        ["2024-01-31T23:59:59.5Z", "2024-02-01 01:00:01 +0100"],
        ["31.01.2024 23:59:59,5", "01.02.2024 00:00:01"],
        ["1/31/24 11:59:59.5 PM", "2/1/24 12:00:01 AM"],
        ["Wed, 31 Jan 2024 23:59:59.5 GMT", "February 1st, 2024 0:00:01 UTC"],
        ["2024/01/31 23:59:59.5", "2024/2/1 0:00:01"],
        ["31/12/99 23:59:59.5", "01/01/00 00:00:01"],
        ["31-Jan-24 23:59:59.5", "1-FEB-24 00:00:01"],
        ["Jan 31 24 23:59:59.5", "Feb 1 24 00:00:01"],
        ["Sun Mar 31 2024 01:59:59.5 GMT+0100", "Sun Mar 31 2024 03:00:01 GMT+0200"],
        ["01/02/2024 10:00:00", "01/02/2024 10:00:01.5"],
    ],
)
def test_spellings_give_the_same_seconds(cells):
    assert elapsed_s(cells) == [0, 1.5]
    assert elapsed_s(cells[::-1]) == [1.5, 0]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["01/01/2024 10:00", "02/01/2024 10:00"], "day or its month"),
        (["2024-01-31 10:00Z", "2024-01-31 10:00"], "no time zone"),
        (["2024-01-31 10:00", "2024-02-31 10:00"], "not a date"),
        (["13/01/2024 10:00", "01/14/2024 10:00"], "not a date"),
        (["2024-01-31 10:00", "2024-01-31 10:00 CST"], "not a date"),
        (["2024-01-31 10:00", "15:46.7"], "not a date"),
    ],
)
def test_a_doubtful_cell_is_named(cells, cause):
    with pytest.raises(BadDate, match=cause) as caught:
        elapsed_s(cells)
    assert caught.value.index == 1

"""A row of a table is never taken for its header."""

import json
import sys

import pytest

from agentsched.cli.main import main

TICKETS = "id,type,message\n1,bug,It crashes\n2,question,Where is it?\n3,bug,It hangs\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "echo_agent.py").write_text("async def agent(text):\n    return text\n")

    def run(name, text, *flags):
        (tmp_path / name).write_text(text)
        files = ["--inputs", str(tmp_path / name), "--out", str(tmp_path / "out")]
        return main(["run", str(tmp_path / "echo_agent.py"), *files, "--policy", "fcfs", *flags])

    return run


@pytest.mark.parametrize(
    "text",
    [
        TICKETS,
        "Tickets of May\n" + TICKETS.replace(",", ";"),
        TICKETS.replace(",", "|"),
        TICKETS.replace("\n", "\n\n"),
        "Tickets of May\n\n" + TICKETS,
        'id,type,message\n1,bug,"It says\nquestion\nand stops"\n',
        "id,type,message\n1,bug,It lists a|question|b\n2,bug,a|b|c\n",
    ],
)
def test_a_table_with_no_input_column_is_refused_with_its_columns(run, capsys, text):
    assert run("tickets.csv", text) == 2
    error = capsys.readouterr().err
    assert "'id', 'type', 'message'" in error and "--input-column" in error


def test_a_column_is_chosen_only_from_the_header(run, capsys):
    assert run("tickets.csv", TICKETS, "--input-column", "question") == 2
    assert "no column 'question'. Its columns are 'id', 'type', 'message'" in capsys.readouterr().err


def test_inputs_above_a_word_that_could_be_a_heading_are_not_dropped(run, capsys):
    assert run("words.csv", "apple\nquestion\npear\n") == 2
    assert "line 2: 'question' could be a header or an input" in capsys.readouterr().err


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tickets.csv", TICKETS),
        ("tickets.jsonl", '{"message": "It crashes"}\n{"message": "Where is it?"}\n{"message": "It hangs"}'),
    ],
)
def test_the_chosen_column_is_run(run, tmp_path, name, text):
    assert run(name, text, "--input-column", "Message") == 0
    rows = map(json.loads, (tmp_path / "out/fcfs/requests.jsonl").read_text().splitlines())
    assert sorted(row["output"] for row in rows) == ["It crashes", "It hangs", "Where is it?"]


def test_rows_of_a_trace_above_its_header_are_not_dropped(tmp_path, capsys):
    (tmp_path / "trace.csv").write_text("0,10,5\nTIMESTAMP,ContextTokens,GeneratedTokens\n1,10,5\n")
    assert main(["simulate", str(tmp_path / "trace.csv")]) == 2
    assert "line 1: a row of values stands above the header" in capsys.readouterr().err

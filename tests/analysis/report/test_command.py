import json
import shutil

import pytest

from agentsched.analysis.report import folder
from agentsched.cli.main import main
from agentsched.metrics.records import RequestRecord, Span


@pytest.fixture
def copy(simulated, tmp_path):
    return shutil.copytree(simulated, tmp_path / "copy")


def edit_summary(path, change):
    summary = json.loads((path / "summary.json").read_text())
    change(summary)
    (path / "summary.json").write_text(json.dumps(summary))


def kill(path, policy, lines):
    """Leave this many whole requests, and half a line in both files."""
    for name, whole in (("requests.jsonl", lines), ("spans.jsonl", 5 * lines)):
        text = (path / policy / name).read_text().splitlines(keepends=True)
        (path / policy / name).write_text("".join(text[:whole]) + text[whole][:30])


def test_a_killed_policy_is_shown_but_not_compared(copy, capsys):
    edit_summary(copy, lambda summary: summary["runs"].pop())
    kill(copy, "auto", 20)
    assert main(["report", str(copy)]) == 0
    headline, warning, *_ = capsys.readouterr().out.splitlines()
    assert headline.startswith("Under fcfs, 60 of 60 requests completed")
    assert warning.startswith("auto was interrupted") and "only the 20 requests" in warning
    page = (copy / "report.html").read_text()
    assert "auto (interrupted)" in page and "20 of 20" in page and "auto against" not in page


def test_a_run_killed_in_its_first_policy_claims_no_basis_and_no_utilisation(copy):
    edit_summary(copy, lambda summary: summary.update(environment={}, runs=[]))
    kill(copy, "auto", 0)
    kill(copy, "fcfs", 10)
    assert main(["report", str(copy)]) == 0
    page = (copy / "report.html").read_text()
    assert "No policy ran to its end" in page and "measured or modelled was not recorded" in page
    _, fcfs = folder.read(copy, None, keep=1, text=True).cases
    assert fcfs.summary["utilization"] == {"cpu": None, "gpu": None}


def test_a_run_stopped_by_a_signal_says_how_many_were_cancelled(store, capsys):
    ended = [("completed", 1.0), ("cancelled", 2.0), ("cancelled", 2.0)]
    path = store([RequestRecord(id, "a", "cpu", status, 0.0, 0.0, s) for id, (status, s) in enumerate(ended)])
    edit_summary(path, lambda summary: summary.update(runs=[]))
    assert main(["report", str(path)]) == 0
    assert "3 requests that had ended, 2 of them by being cancelled. Slow ones" in capsys.readouterr().out


def test_the_page_counts_the_replies_that_were_cut(store, simulated):
    path = store([RequestRecord(0, "a", "gpu", "completed", 0.0, 0.0, 1.0, marks=("truncated",))])
    assert main(["report", str(path)]) == 0
    assert "fcfs: 1 had an LLM reply cut off" in (path / "report.html").read_text()
    assert "reply cut off" not in (simulated / "report.html").read_text()


def test_a_summary_without_its_records_gives_tables_and_a_warning(copy, capsys):
    shutil.rmtree(copy / "auto")
    shutil.rmtree(copy / "fcfs")
    assert main(["report", str(copy / "summary.json")]) == 0
    assert "fcfs has records of 0 requests, and its summary counts 60" in capsys.readouterr().out
    assert "60 of 60" in (copy / "report.html").read_text()


def test_no_text_keeps_inputs_outputs_and_messages_out_of_both_files(store):
    path = store(
        [
            RequestRecord(0, "a", "cpu", "completed", 0.0, 0.0, 1.0, "secret in", {"answer": "secret out"}),
            RequestRecord(1, "a", "cpu", "failed", 0.0, 0.0, 1.0, "secret", None, "KeyError: secret"),
            Span(0, 0, (), "llm", "llm", "completed", 0.0, 0.0, 1.0, prefix="secret hash"),
        ]
    )
    for flags, shown in (([], True), (["--no-text"], False)):
        assert main(["report", str(path), *flags]) == 0
        for text in ((path / name).read_text() for name in ("report.html", "trace.json")):
            assert ("secret" in text, "KeyError" in text) == (shown, True)


def end_before_arrival(path):
    row = json.loads((file := path / "fcfs/requests.jsonl").read_text().splitlines()[0])
    file.write_text(json.dumps(row | {"arrival_s": 5.0, "finished_s": 1.0}) + "\n")


def break_line(path):
    file = path / "fcfs/spans.jsonl"
    file.write_text(file.read_text().replace('"id": 3,', '"id": 3', 1))


@pytest.mark.parametrize(
    ("damage", "flags", "cause"),
    [
        (shutil.rmtree, [], "there is no such folder"),
        (lambda path: (path / "summary.json").unlink(), [], "holds no summary.json"),
        (lambda path: edit_summary(path, lambda s: s.update(format=2)), [], "has format 2"),
        (
            lambda path: edit_summary(path, lambda s: s["runs"][0]["latency_s"]["total"].update(p90="1,5")),
            [],
            "fcfs.latency_s.total.p90 must be a number, not '1,5'",
        ),
        (break_line, [], "spans.jsonl, line 3"),
        (end_before_arrival, [], "requests.jsonl, line 1: finished_s is 1.0, before its arrival_s of 5.0"),
        (
            lambda path: edit_summary(path, lambda s: s["runs"][0].update(policy=3)),
            ["--policy", "none"],
            "policy must be text, not 3",
        ),
        (lambda path: None, ["--policy", "atuo"], "Did you mean 'auto'"),
        (
            lambda path: (path / "trace.json").write_text("mine"),
            [],
            "trace.json exists and is not one of our",
        ),
    ],
)
def test_bad_input_names_its_cause_and_changes_no_file(copy, capsys, damage, flags, cause):
    damage(copy)
    before = {path: path.read_bytes() for path in copy.glob("*.*")}
    assert main(["report", str(copy), *flags]) == 2
    assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in copy.glob("*.*")} == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_records_are_read_as_an_editor_saves_them(store, encoding):
    path = store([RequestRecord(0, "café", "cpu", "completed", 0.0, 0.0, 1.0)])
    row = json.loads((file := path / "fcfs/requests.jsonl").read_text())
    file.write_bytes((json.dumps(row | {"later": 1}, ensure_ascii=False) + "\r\n\r\n").encode(encoding))
    (case,) = folder.read(path, None, keep=1, text=True).cases
    assert list(case.recording.latencies_s("café")) == [1.0]

import json
import time

import pytest

import agentsched as ags
from agentsched.cli.main import main
from agentsched.formats.results import ResultFolder

pytestmark = pytest.mark.usefixtures("cluster")


@ags.tool
def double(number):
    return 2 * number


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def interrupt(folder, policy):
    """Leave what a killed run would: two requests that ended, one that was cancelled, and half a line."""
    log = folder / policy / "requests.jsonl"
    ended = {row["id"]: row for row in rows(log)}
    lines = [ended[3], ended[0], ended[1] | {"status": "cancelled", "output": None}]
    log.write_text("".join(json.dumps(row) + "\n" for row in lines) + json.dumps(ended[2])[:30])
    summary = json.loads((folder / "summary.json").read_text())
    runs = [run for run in summary["runs"] if run["policy"] != policy]
    (folder / "summary.json").write_text(json.dumps(summary | {"runs": runs}))


def test_a_resumed_run_does_only_the_rest_and_leaves_a_whole_result(tmp_path):
    seen = []

    async def agent(number):
        seen.append(number)
        return await double(await double(number))

    ags.run(agent, range(5), out=tmp_path, resume=True)
    interrupt(tmp_path, "auto")
    before = (tmp_path / "auto/requests.jsonl").read_text()
    for inputs, cause in ((range(1, 6), "request 0 had another input"), (range(6), "requests 5, not 6")):
        with pytest.raises(ags.InputError, match=cause):
            ags.run(agent, inputs, out=tmp_path, resume=True)
    assert (tmp_path / "auto/requests.jsonl").read_text() == before

    seen.clear()
    result = ags.run(agent, range(5), out=tmp_path, resume=True)
    assert seen == [1, 2, 4] and result.outputs == [0, 4, 8, 12, 16]
    assert result.summary["counts"]["completed"] == result.summary["counts"]["offered"] == 5
    assert "3 of its 5 requests" in str(result.summary["notes"])
    assert sorted(row["id"] for row in rows(tmp_path / "auto/requests.jsonl")) == [0, 1, 2, 3, 4]
    spans = {span["id"]: span for span in rows(tmp_path / "auto/spans.jsonl")}
    assert len(spans) == 10
    assert all(spans[id]["request"] == span["request"] for span in spans.values() for id in span["after"])
    assert main(["report", str(tmp_path)]) == 0

    assert ags.run(agent, range(5), out=tmp_path, resume=True).outputs == result.outputs
    assert seen == [1, 2, 4]


def test_the_command_keeps_a_finished_policy_and_goes_on_with_the_next(tmp_path, capsys):
    command = f"run chat --llm emulated --requests 4 --max-tokens 2 --policy fcfs,auto --out {tmp_path}"
    assert main(command.split()) == 0
    first = (tmp_path / "fcfs/requests.jsonl").read_text()
    interrupt(tmp_path, "auto")
    assert main([*command.split(), "--resume"]) == 0
    assert "auto was resumed: 2 of its 4" in " ".join(capsys.readouterr().out.split())
    assert (tmp_path / "fcfs/requests.jsonl").read_text() == first
    runs = json.loads((tmp_path / "summary.json").read_text())["runs"]
    assert [(run["policy"], run["counts"]["completed"]) for run in runs] == [("fcfs", 4), ("auto", 4)]


def test_a_folder_that_another_run_is_writing_cannot_be_resumed(tmp_path):
    with ResultFolder(tmp_path), pytest.raises(ags.InputError, match="another run is writing"):
        ags.run(double, [1], out=tmp_path, resume=True)


def test_an_agent_that_blocks_the_driver_makes_the_timings_suspect():
    async def blocking(seconds):
        time.sleep(seconds)

    held, free = (ags.run(blocking, [seconds]).summary for seconds in (0.8, 0))
    assert held["driver_lag"]["suspect"] and "suspect" in str(held["notes"])
    assert not free["driver_lag"]["suspect"]

import json

import pytest

from agentsched.cli.main import main


@pytest.mark.usefixtures("cluster")
def test_the_ratio_is_against_the_faster_bare_call(capsys):
    assert main(["bench", "runtime", "--rounds", "1", "--calls", "5", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    p50 = {way: times_s["p50"] for way, times_s in report["call_s"].items()}
    assert report["ratio"] == pytest.approx(p50["tool"] / min(p50["awaited"], p50["blocking"]))

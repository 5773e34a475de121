import statistics

import pytest

from agentsched.experiments.benchmarks import _serve_kv, _serve_rig, _serve_workers


def test_commands_have_the_published_quantiles():
    tasks = _serve_workers.command_times_s(100, 20)
    cuts_s = statistics.quantiles([s * _serve_workers.SPEEDUP for task in tasks for s in task], n=100)
    assert [cuts_s[p - 1] for p in (25, 50, 90, 99)] == pytest.approx([0.05, 5.1, 10.6, 29], rel=0.1)
    assert [len(task) for task in tasks] == [20] * 100


@pytest.mark.usefixtures("offline")
def test_the_emulated_server_evicts_only_when_its_cache_holds_half():
    from agentsched.experiments.benchmarks import serve

    options = {"tasks": 6, "turns": 2, "rounds": 1}
    report = _serve_rig.offline(serve._measure_part, part="kv", options=options)
    half, ample = (report["caches"][size]["runs"] for size in ("half", "ample"))
    assert half["direct"][0]["cached"] < 0.4 < ample["direct"][0]["cached"] == ample["served"][0]["cached"]
    assert _serve_kv.render(report).count("Gain: ") == 2

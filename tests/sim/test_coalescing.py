"""Tool steps with a batch form: hand-worked cases, and what a replay and a profile make of them."""

import dataclasses
import json

import pytest

import agentsched as ags
from agentsched.formats.results import ResultFolder
from agentsched.formats.stored import read_folder
from agentsched.metrics.records import RequestRecord, Span
from agentsched.profiling.fit import fit
from agentsched.profiling.measure import Measurements, Together
from agentsched.scenario import replay
from agentsched.scenario.demand import BatchCost, ToolDemand

BATCH = {"max_batch": 4, "further_cost": 0.25}


def scenario(*steps, requests=5, **load):
    classes = [{"name": f"class{number}", "steps": [step]} for number, step in enumerate(steps)]
    return {"format": 1, "system": {"cores": 1}, "load": {"requests": requests, **load}, "class": classes}


def ends(source, policy):
    return [pytest.approx(request.finished_s) for request in ags.simulate(source, policy=policy).requests]


def test_a_batch_costs_its_dearest_call_and_a_share_of_each_other():
    step = {"tool": "t", "cpu_s": {"values": [1, 4, 1, 2, 3], "in_turn": True}, "wait_s": 2, **BATCH}
    result = ags.simulate(scenario(step), policy=Together())
    assert [(span.together, span.cpu_s, span.end_s) for span in result.spans] == [
        *[(4, 5 / 4, 5 + 3.5)] * 4,
        (1, 3, 8.5 + 5),
    ]
    assert ends(scenario(step), "per-core") == [3, 9, 12, 16, 21]


def test_a_lone_call_never_waits_and_other_tools_do_not_ride():
    step = {"tool": "t", "cpu_s": 1, **BATCH}
    assert ends(scenario(step, requests=3, concurrency=1), Together()) == [1, 2, 3]
    others = {**step, "tool": "u"}, {**step, "gil": 0.5}, {"tool": "t", "cpu_s": 1}
    assert ends(scenario(step, *others, requests=4), Together()) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_batch": 4}, "needs further_cost"),
        ({"further_cost": 0.1}, "needs max_batch"),
        ({**BATCH, "max_batch": 1}, "max_batch must be a whole number from 2"),
        ({**BATCH, "further_cost": -1}, "further_cost must be a number at least 0"),
    ],
)
def test_half_a_batch_form_is_refused(keys, message):
    with pytest.raises(ags.InputError, match=message):
        ags.simulate(scenario({"tool": "t", "cpu_s": 1, **keys}))


@pytest.mark.parametrize("requests", [5, 6])  # with a lone call, and with batches of two sizes only
def test_a_replay_has_the_costs_of_lone_calls_and_the_batch_form(requests):
    document = scenario({"tool": "t", "cpu_s": 1, "wait_s": 0.5, **BATCH}, requests=requests)
    recorded = ags.simulate(document, policy=Together())
    assert ends(recorded, "per-core") == [1.5 * (number + 1) for number in range(requests)]
    assert ends(recorded, Together()) == [request.finished_s for request in recorded.requests]


def test_with_one_size_to_go_by_a_lone_call_costs_as_much_as_the_batch():
    recorded = ags.simulate(scenario({"tool": "t", "cpu_s": 1, **BATCH}, requests=4), policy=Together())
    assert ends(recorded, "per-core") == [1.75, 3.5, 5.25, 7]


def test_a_failed_batch_is_left_out_of_a_replay():
    spans = [
        Span(0, 0, (), "tool", "before", "completed", 0.0, 0.0, 1.0, 1, 1.0, 0.0),
        Span(1, 0, (0,), "tool", "t", "failed", 1.0, 1.0, 4.0, 1, 1.0, 0.0, together=3),
        Span(2, 0, (1,), "tool", "t", "completed", 4.0, 4.0, 6.0, 1, 2.0, 0.0),
    ]
    (program,) = replay.programs([RequestRecord(0, "x", "cpu", "completed", 0.0, 0.0, 6.0)], spans, 1)
    assert (program.steps, program.after) == ([ToolDemand("before", 1.0), ToolDemand("t", 2.0)], None)


def test_a_batch_is_one_neighbour_where_the_run_queue_time_is_unknown():
    spans = [Span(id, id, (), "tool", "t", "completed", 0.0, 0.0, 3.0, 1, 0.5, together=2) for id in (0, 1)]
    costs = replay.ToolCosts(spans, cores=1)
    assert costs.of(spans[0]) == ToolDemand("t", 1.0, 2.0, batch=BatchCost(2, 0.0))


def test_the_batch_size_is_stored_and_checked(tmp_path):
    span = Span(0, 0, (), "tool", "t", "completed", 0.0, 0.0, 1.0, together=3)
    with ResultFolder(tmp_path) as folder:
        folder.log("p").add_span(span)
    assert read_folder(tmp_path).spans("p") == [span]
    older = {key: value for key, value in span._asdict().items() if key != "together"}
    (tmp_path / "p/spans.jsonl").write_text(json.dumps(older) + "\n")
    assert read_folder(tmp_path).spans("p")[0].together == 1
    for bad in (0, None, "3", 1.5):
        (tmp_path / "p/spans.jsonl").write_text(json.dumps(older | {"together": bad}) + "\n")
        with pytest.raises(ags.InputError, match="line 1: together must be"):
            read_folder(tmp_path).spans("p")


def test_a_profile_recovers_the_batch_form():
    truth = scenario({"tool": "t", "cpu_s": 1.0, **BATCH}, requests=8)

    def run(policy):
        result = ags.simulate(truth, policy=policy)
        return dataclasses.replace(result, summary=result.summary | {"workers": {"limited": False}})

    batches = {size: run(ags.Microbatch(b_cap=size)) for size in (1, 2)}
    measured = Measurements([batches[1]] * 2, batches, {1: 0.0}, frozenset(), 0.0, run(Together()), {"t": 4})
    steps = fit(measured, {"class0": 1.0}, False).document["class"][0]["steps"]
    assert steps == [{"tool": "t", "cpu_s": 1.0, "wait_s": 0.0, **BATCH}]

import pickle
import sys

import pandas as pd
import pytest

import agentsched as ags
from agentsched.metrics.records import RequestRecord


@pytest.fixture(scope="module")
def result():
    return ags.simulate("web_langchain:0.5,chat:0.5", policy="comb", cores=4, requests=40, rate=2.0)


def test_the_frames_agree_with_the_summary(result):
    requests, spans, classes, summary = map(result.to_frame, ("requests", "spans", "classes", "summary"))
    assert list(requests.id) == list(range(40))
    assert requests.latency_s.mean() == pytest.approx(summary.mean_s.item())
    assert summary.p90_s.item() == result.summary["latency_s"]["total"]["p90"]
    by_class = requests.groupby("class").latency_s.mean().to_dict()
    assert by_class == pytest.approx(classes.set_index("class").mean_s.to_dict())
    assert spans.cpu_s.sum() / 4 / summary.makespan_s.item() == pytest.approx(summary.cpu_utilization.item())
    assert set(pd.concat([requests, spans, classes, summary]).eval("policy == 'comb'")) == {True}


def test_outputs_stay_as_they_are_and_a_missing_figure_is_not_zero(result):
    records = [
        RequestRecord(0, "a", "cpu", "completed", 0, 1, 3, [1, 2], 2**60 + 1),
        RequestRecord(1, "a", "cpu", "rejected", 0, None, 0, [3, 4], None, "full"),
    ]
    made = ags.Result(result.summary, {}, records, [])
    frame = made.to_frame()
    assert (list(frame.input), list(frame.output)) == ([[1, 2], [3, 4]], [2**60 + 1, None])
    assert frame.latency_s[0] == 3 and frame.latency_s.isna()[1]
    assert list(made.to_frame("spans").columns) == list(result.to_frame("spans").columns)


def test_it_displays_itself_without_making_its_records(result):
    page = ags.Result(result.summary, result.environment, None, None)._repr_html_()
    assert "Under comb, 40 of 40 requests completed" in page
    assert all(word in page for word in ("Simulated", "web_langchain", "summarize"))


def test_it_pickles_and_prints_briefly(result):
    assert pickle.loads(pickle.dumps(result)).to_frame().equals(result.to_frame())
    assert repr(result).startswith("<Result: comb, simulated, 40 of 40 completed, P50 ")


def test_errors_name_their_cause(result, monkeypatch):
    with pytest.raises(ags.InputError, match="Did you mean 'spans'"):
        result.to_frame("span")
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        result.to_frame()

import csv
from pathlib import Path

import pytest

from agentsched.experiments.figures import claims, fit, parameters
from agentsched.experiments.figures.baselines import Baselines
from agentsched.experiments.figures.claims import CLAIMS
from agentsched.experiments.figures.model import Model

PAPER = Path(__file__).parents[4] / "shared/data/paper"
CALIBRATION = [key for key, claim in CLAIMS.items() if claim.role == "calibration"]


def test_only_figures_without_a_policy_reach_the_fit(tmp_path, monkeypatch):
    assert {key for stage in parameters.STAGES for key in stage.rows} <= set(CALIBRATION)

    model, ran = Model(parameters.fitted(), tmp_path), set()
    run = model.run
    monkeypatch.setattr(model, "run", lambda document, policy: ran.add(policy.name) or run(document, policy))
    baselines = Baselines(model)
    assert all(baselines.value(key) > 0 for key in CALIBRATION)
    assert ran == {"fcfs"}


def test_each_stored_value_is_fitted_once_and_listed_with_its_origin():
    values = parameters.fitted()
    free = [free.name for stage in parameters.STAGES for free in stage.free]
    assert sorted([*free, *parameters.FIXED]) == sorted(values)
    assert set(values) <= {row.name for row in parameters.listing(values) if row.origin and row.remark}


@pytest.mark.parametrize("name", ["web.16core.tool_s", "web.gil", "power.core_busy_w"])
def test_the_stored_values_are_what_the_fit_finds(name):
    values = parameters.fitted()
    (stage,) = (stage for stage in parameters.STAGES if stage.free[0].name == name)
    found = fit.fit_stage(stage, values)
    assert found == pytest.approx({key: values[key] for key in found}, rel=0.02)


@pytest.mark.skipif(not PAPER.is_dir(), reason="needs the paper's tables")
def test_the_published_values_are_the_papers():
    def rows(name):
        return list(csv.DictReader((PAPER / f"v3_{name}.csv").read_text().splitlines()))

    ends_s = {}
    for row in rows("batch_end_times"):
        policy = row["policy"].replace("baseline", "fcfs")
        ends_s.setdefault((row["workload"][:3], row["system"]), {})[policy] = float(row["end_s"])
    assert ends_s == claims.ENDS_S
    for row in rows("gain_ratio"):
        for ratio in ("r64", "r128"):
            assert CLAIMS[f"{ratio}/{row['workload'][:3]}/sys{row['system']}"].published == float(row[ratio])
    for row in rows("llm_throughput"):
        for system in ("sys1", "sys2"):
            published = CLAIMS[f"tokens{row['batch_size']}/llm/{system}"].published
            assert published == round(float(row[f"{system}_tokens_per_s"]))

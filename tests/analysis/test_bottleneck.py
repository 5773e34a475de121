"""The "Bottleneck" line names what work queued for, although LLM calls take longer than tools."""

import pytest

from agentsched.cli.main import main

SCENARIO = """
format = 1
system = {{ cores = {cores} }}
load = {{ {load} }}

[[class]]
name = "agent"
steps = [{{ tool = "parse", cpu_s = {cpu_s} }}, {{ input_tokens = 50, output_tokens = 600 }}]
"""


@pytest.mark.parametrize(
    ("policy", "cores", "load", "cpu_s", "named"),
    [
        ("fcfs", 2, "requests = 300, rate = 2", 0.5, "the cores ("),
        ("fcfs", 2, "requests = 32", 0.2, "the cores ("),
        ("auto", 2, "requests = 32", 0.2, "the cores ("),
        ("per-core", 2, "requests = 32", 0.2, "the cores ("),
        ("comb", 2, "requests = 32", 0.1, "the policy's limit on requests ("),
        ("fcfs", 64, "requests = 32", 0.2, "the LLM ("),
        ("auto", 8, "requests = 50, rate = 1", 0.2, "the LLM ("),
    ],
)
def test_the_table_and_the_report_name_it(tmp_path, capsys, policy, cores, load, cpu_s, named):
    (path := tmp_path / "scenario.toml").write_text(SCENARIO.format(cores=cores, load=load, cpu_s=cpu_s))
    assert main(["simulate", str(path), "--policy", policy, "--out", str(tmp_path / "out")]) == 0
    assert f"Bottleneck: {named}" in capsys.readouterr().out
    assert main(["report", str(tmp_path / "out")]) == 0
    assert f"Bottleneck: {named}" in (tmp_path / "out/report.html").read_text().replace("&#39;", "'")

import json

import pytest

import agentsched as ags
from agentsched.cli.main import main

PROFILE = """format = 1
max_batch_tokens = 100
host_cores = 0.0
tokenize_s = 0.0
detokenize_s = 0.0
[step]
base_s = 0.001
per_prefill_s = 0.001
"""
SIZE = "[size]\ntoken_flops = 1e9\npair_flops = 1e-6\nkv_bytes = 1e5\n"
PROMPT = {"input_tokens": 984, "output_tokens": 3}
"""About 1 s on the GPU. On the CPU it is 4 core-seconds, and its cache takes 0.0984 s to move."""


@pytest.fixture
def scenario(tmp_path):
    (path := tmp_path / "gpu.toml").write_text(PROFILE + SIZE)

    def make(steps=(PROMPT,), load=None, **system):
        machine = {"cores": 4, "gpu": str(path), "prefill_gflops": 250, "transfer_gbs": 1} | system
        classes = [{"name": "a", "steps": list(steps)}]
        return {"format": 1, "system": machine, "load": load or {"requests": 1}, "class": classes}

    return make


def prefills(result):
    return sorted((span for span in result.spans if span.kind == "prefill"), key=lambda span: span.request)


def test_the_first_token_follows_the_job_the_transfer_and_one_step(scenario):
    result = ags.simulate(scenario(prefill="cpu"), requests=3)
    first, _, third = prefills(result)
    assert (first.name, first.threads, first.cpu_s) == ("cpu-prefill", 2, pytest.approx(4))
    assert first.end_s == pytest.approx(2 + 0.0984 + 0.003)
    assert (third.ready_s, third.start_s) == (0, pytest.approx(2))
    assert result.summary["llm"]["ttft_s"]["p99"] == third.end_s == pytest.approx(4 + 0.0984 + 0.002)
    assert result.summary["marks"] == {"cpu-prefill": 3}


def test_a_job_takes_cores_from_the_budget_of_the_tools(scenario):
    steps = [{"parallel": [[PROMPT], [{"tool": "t", "cpu_s": 1.0}]]}]
    both = scenario(steps, prefill="cpu", prefill_threads=4)
    queued, shared = (
        next(span for span in ags.simulate(both, policy=policy).spans if span.kind == "tool")
        for policy in ("per-core", "fcfs")
    )
    assert (queued.start_s, queued.end_s) == pytest.approx((1, 2))
    assert (shared.start_s, shared.end_s) == pytest.approx((0, 1.25))


def test_comb_does_not_take_a_job_for_a_tool(scenario):
    steps = [PROMPT, {"tool": "t", "cpu_s": 5.0}, PROMPT]
    result = ags.simulate(scenario(steps, prefill="cpu"), requests=2, policy=ags.Comb(b_cap=1))
    tool = next(span for span in result.spans if span.kind == "tool")
    assert result.requests[1].admitted_s >= tool.end_s


@pytest.mark.parametrize("policy", ["fcfs", "per-core", "mas", "auto"])
def test_auto_sends_a_call_that_gains_and_no_more_than_its_cap(scenario, policy):
    plain, auto = (
        ags.simulate(scenario(prefill=mode), requests=8, policy=policy) for mode in ("gpu", "auto")
    )
    assert [request.id for request in auto.requests if request.marks] == [2]
    assert prefills(auto)[2].end_s < prefills(plain)[2].end_s
    assert auto.summary["makespan_s"] < plain.summary["makespan_s"] - 0.9
    assert plain.summary["prefill"] is None and auto.summary["prefill"]["on_cpu"] == 1


@pytest.mark.parametrize(
    "system",
    [{"prefill_gflops": 25}, {"transfer_gbs": 0.005}, {"gpus": 8}],
    ids=["slow cores", "slow transfer", "no queue"],
)
def test_auto_changes_nothing_where_the_cpu_cannot_pay(scenario, system):
    plain, auto = (ags.simulate(scenario(prefill=mode, **system), requests=8) for mode in ("gpu", "auto"))
    assert auto.spans == plain.spans and auto.requests == plain.requests


def test_a_queue_of_cached_prompts_is_no_queue(scenario):
    steps = [{"input_tokens": 984, "shared_tokens": 976, "output_tokens": 3}]
    assert not ags.simulate(scenario(steps, prefill="auto"), requests=16).summary["marks"]


def test_a_queue_for_memory_sends_nothing_to_the_cpu(scenario):
    steps = [{"input_tokens": 984, "output_tokens": 5000}]
    load = {"requests": 12, "rate": 1.0}
    assert not ags.simulate(scenario(steps, load, prefill="auto", max_seqs=1)).summary["marks"]


def test_under_a_steady_load_auto_lowers_the_time_to_the_first_token(scenario):
    steps = [{"input_tokens": {"mean": 984, "cv": 0.5}, "output_tokens": 20}]
    load = {"requests": 400, "rate": 0.9}
    plain, auto = (ags.simulate(scenario(steps, load, prefill=mode)).summary for mode in ("gpu", "auto"))
    assert auto["llm"]["ttft_s"]["mean"] < 0.7 * plain["llm"]["ttft_s"]["mean"]
    assert 1 < auto["prefill"]["openings"] < auto["prefill"]["on_cpu"] < 200


def test_flags_reach_a_preset(capsys):
    flags = ["--prefill", "cpu", "--prefill-threads", "8", "--requests", "4", "--json"]
    assert main(["simulate", "chat", *flags]) == 0
    figures = json.loads(capsys.readouterr().out)["runs"][0]["prefill"]
    assert (figures["mode"], figures["threads"], figures["cap"]) == ("cpu", 8, 8)


def test_bad_settings_name_their_cause(scenario, tmp_path):
    with pytest.raises(ags.InputError, match="Did you mean 'auto'"):
        ags.simulate(scenario(prefill="atuo"))
    (path := tmp_path / "sizeless.toml").write_text(PROFILE)
    with pytest.raises(ags.InputError, match="needs the size of the model"):
        ags.simulate(scenario(prefill="auto", gpu=str(path)))

"""`auto` with conversations that do not all fit the KV cache."""

import pytest

import agentsched as ags

TURN = {"input_tokens": 50, "output_tokens": 30, "continues": True}
PLAIN = ags.Auto(without=["kv"])


def simulate(policy, steps, kv_tokens, *others, cores=32, requests=24):
    system = {"cores": cores, "remote_llm": True, "kv_tokens": kv_tokens}
    classes = [{"name": "agent", "share": 0.75, "steps": steps}, *others]
    document = {"format": 1, "system": system, "load": {"requests": requests}, "class": classes}
    return ags.simulate(document, policy=policy)


def conversation(between):
    return [{"input_tokens": 10_000, "output_tokens": 30}, {"repeat": 8, "steps": [between, TURN]}]


def mean_s(result, name="agent"):
    return result.summary["classes"][name]["latency_s"]["total"]["mean"]


def recomputed(result):
    prefills = [span for span in result.spans if span.kind == "prefill" and span.input_tokens > 10_000]
    return sum(span.cached_tokens < 9000 for span in prefills) / len(prefills)


WORKING = conversation({"tool": "test", "cpu_s": 0.5})


def test_only_the_conversations_that_fit_run_and_they_keep_their_caches():
    seated, plain = simulate("auto", WORKING, 100_000), simulate("per-core", WORKING, 100_000)
    assert recomputed(seated) < 0.05 and recomputed(plain) > 0.9
    assert mean_s(seated) < 0.5 * mean_s(plain)
    assert seated.summary["learned"]["bottleneck"] == "kv"


def test_ample_memory_changes_nothing():
    assert mean_s(simulate("auto", WORKING, 1_000_000)) == mean_s(simulate(PLAIN, WORKING, 1_000_000))


def test_conversations_that_pause_for_long_do_not_keep_the_gpu_idle():
    idle = conversation({"pause_s": 300})
    assert mean_s(simulate("auto", idle, 100_000)) < 1.02 * mean_s(simulate("per-core", idle, 100_000))


def test_short_prompts_never_wait_for_a_seat():
    chat = {"name": "chat", "share": 0.25, "steps": [{"input_tokens": 200, "output_tokens": 20}]}
    requests = simulate("auto", WORKING, 100_000, chat).requests
    first_s = min(request.finished_s for request in requests if request.name == "agent")
    assert all(request.finished_s < first_s for request in requests if request.name == "chat")


def test_a_shared_prefix_is_not_counted_once_for_each_request_for_long():
    steps = [{"input_tokens": 8200, "shared_tokens": 8000, "output_tokens": 100}]
    ours, plain = (simulate(policy, steps, 100_000, requests=400) for policy in ("auto", "per-core"))
    assert mean_s(ours) == pytest.approx(mean_s(plain), rel=0.15)


def test_small_contexts_do_not_keep_the_cores_idle_while_their_tools_run_for_long():
    steps = [
        {"input_tokens": 3000, "output_tokens": 30},
        {"tool": "build", "cpu_s": {"mean": 20, "cv": 0.3}},
        TURN,
    ]
    ours, plain = (simulate(policy, steps, 50_000, requests=64) for policy in ("auto", "per-core"))
    assert mean_s(ours) < 1.05 * mean_s(plain)

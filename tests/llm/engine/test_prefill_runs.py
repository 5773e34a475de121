"""A prefill in one process and its decode in another, behind the scheduler."""

import asyncio
import json
import os
import random

import psutil
import pytest

import agentsched as ags
from agentsched.runtime.processes import mentions

pytestmark = pytest.mark.usefixtures("cluster")


def words(count, seed=0):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(1, 96)}" for _ in range(count))


async def asks(text):
    return await ags.generate(text, max_tokens=6)


async def gives_up(text):
    call = asyncio.create_task(asks(text))
    await asyncio.sleep(0)
    call.cancel()
    await asyncio.wait([call])


async def loses_the_worker(text):
    for process in psutil.Process(os.getpid()).children(recursive=True):
        if mentions(process, "ray::_Prefiller"):
            process.kill()
    return await asks(text)


async def misspells(text):
    return await ags.generate(text, temprature=1)


async def sends_two(text):
    return await asyncio.gather(asks(text), asks(text))


STEPS = [
    (asks, words(700)),
    (asks, words(1)),
    (gives_up, words(2000)),
    (misspells, words(5)),
    (asks, words(3500)),
    (sends_two, words(2500)),
    (loses_the_worker, words(700)),
    (asks, words(700)),
]


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny(max_position_embeddings=4096)


@pytest.fixture(scope="module")
def result(folder):
    import ray

    with pytest.MonkeyPatch.context() as patch:
        # Room for 3,000 tokens of this model.
        share = 3000 * 1024 / ray.cluster_resources()["object_store_memory"]
        patch.setattr("agentsched.runtime.prefill._STORE_SHARE", share)
        options = {"model": str(folder), "prefill": "cpu", "prefill_cap": 1, "prefill_threads": 1}
        return ags.run(lambda step: step[0](step[1]), STEPS, concurrency=1, policy="per-core", **options)


def spans_of(result, request):
    return [span for span in result.spans if span.request == request]


def test_the_tokens_are_those_of_a_plain_run(result, folder, drain):
    from agentsched.llm.engine import Engine
    from agentsched.llm.messages import Prompt

    prompts = [Prompt([{"role": "user", "content": text}], 6) for _, text in STEPS]
    plain = [reply.text for reply in drain(Engine(folder), prompts)]
    assert len(set(plain)) > 4
    assert result.outputs == [*plain[:2], None, None, plain[4], [plain[5]] * 2, *plain[6:]]


def test_one_prefill_span_runs_from_the_call_to_the_first_token(result):
    prefill, decode = spans_of(result, 0)
    assert (prefill.kind, prefill.name, prefill.threads) == ("prefill", "cpu-prefill", 1)
    assert (prefill.input_tokens, decode.output_tokens, decode.after) == (700, 6, (prefill.id,))
    assert (
        result.requests[0].admitted_s <= prefill.ready_s <= prefill.start_s < prefill.end_s == decode.start_s
    )
    assert prefill.cpu_s > 0 and result.requests[0].marks == ("cpu-prefill",)


def test_a_job_waits_for_its_turn_in_the_scheduler(result):
    first, second = (span for span in spans_of(result, 5) if span.kind == "prefill")
    assert second.ready_s < second.start_s and second.start_s - first.start_s > first.cpu_s / 2


def test_a_cancelled_job_stops_early_and_leaves_a_span(result):
    (span,) = spans_of(result, 2)
    assert (span.kind, span.name, span.status) == ("prefill", "cpu-prefill", "cancelled")
    assert spans_of(result, 3)[0].start_s >= span.end_s and not result.requests[2].marks


def test_a_bad_prompt_gets_the_engines_own_error(result):
    assert "LlmError" in result.requests[3].error and "temprature" in result.requests[3].error


def test_the_engine_does_what_the_cpu_cannot_and_a_lost_worker_is_replaced(result):
    assert [bool(request.marks) for request in result.requests[4:]] == [False, True, False, True]
    assert [span.name for span in spans_of(result, 6)] == ["llm", "llm"]
    notes = " ".join(result.summary["notes"])
    assert "over the 3 MB" in notes and "its process died" in notes and "Workers limited" not in notes
    assert result.summary["prefill"]["left_to_engine"] == 3
    assert result.summary["marks"] == {"cpu-prefill": 4}


def test_a_replay_has_one_llm_call_for_each(result):
    replayed = ags.simulate(result)
    assert [span.input_tokens for span in spans_of(replayed, 0)] == [700, 700]


@pytest.fixture
def slow_gpu(tmp_path):
    """It takes 0.2 s for 100 tokens of a model so small that the CPU takes a few milliseconds."""
    path = tmp_path / "slow.toml"
    path.write_text(
        "format = 1\nmax_batch_tokens = 16\nprefix_cache = false\n[step]\nbase_s = 1e-3\nper_prefill_s = 2e-3\n"
        "[size]\ntoken_flops = 2e6\npair_flops = 1e3\nkv_bytes = 1e3\n"
    )
    return f"emulated:{path}"


def test_auto_uses_the_cpu_only_behind_a_queue(slow_gpu):
    async def serve():
        async with ags.Runtime(
            "fcfs", llm=slow_gpu, prefill="auto", prefill_cap=1, prefill_threads=1
        ) as runtime:
            await runtime.submit(asks, "x" * 400)
            assert runtime.stats()["stages"]["prefill"]["cpu_s"] == 0
            burst = [asyncio.create_task(runtime.submit(asks, "x" * 400)) for _ in range(3)]
            await burst[1]
            assert not burst[2].done() and runtime.stats()["stages"]["prefill"]["cpu_s"] > 0
            await asyncio.gather(*burst)

    asyncio.run(serve())


def test_the_flag_reaches_the_run(slow_gpu, tmp_path, capsys):
    from agentsched.cli.main import main

    flags = [
        "--llm",
        slow_gpu,
        "--prefill",
        "cpu",
        "--prefill-cap",
        "1",
        "--policy",
        "comb",
        "--requests",
        "2",
    ]
    agent = tmp_path / "brief.py"
    agent.write_text(
        "import agentsched as ags\nasync def agent(text): return await ags.generate(text, max_tokens=2)\n"
    )
    (inputs := tmp_path / "inputs.txt").write_text("one\ntwo\n")
    assert (
        main(
            [
                "run",
                f"{agent}:agent",
                "--inputs",
                str(inputs),
                *flags,
                "--out",
                str(tmp_path / "out"),
                "--json",
            ]
        )
        == 0
    )
    summary = json.loads(capsys.readouterr().out)
    assert summary["environment"]["prefill"] == "cpu" and summary["environment"]["prefill_gflops"] > 0
    assert summary["runs"][0]["marks"] == {"cpu-prefill": 2}
    assert ags.simulate(tmp_path / "out").summary["marks"] == {"cpu-prefill": 2}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"llm": "http://127.0.0.1:9/v1", "prefill": "auto"}, "an HTTP server cannot take one"),
        ({"llm": "emulated", "fallback_llm": "local", "prefill": "cpu"}, "leave out --fallback-llm"),
        ({"prefill": "cpus"}, "Did you mean 'cpu'"),
        ({"prefill_cap": 2}, "no effect without --prefill"),
        ({"prefill": "cpu", "prefill_threads": 10_000}, "more than the"),
        ({"prefill": "cpu", "prefill_cap": 0}, "at least 1"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(options, cause):
    with pytest.raises(ags.InputError, match=cause):
        ags.Runtime(**options)

"""A real `transformers serve` process, and whole runs through the scheduler."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
from aiohttp import web

import agentsched as ags
from agentsched.cli.main import main
from agentsched.core.errors import InputError
from agentsched.host.processes.trees import family
from agentsched.llm.hub import DEFAULT_MODEL, fetch_model

KEY = "sk-test-0123456789abcdef"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    pytest.importorskip("uvicorn", reason="needs transformers[serving]")
    model = str(fetch_model(DEFAULT_MODEL))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --device cpu --dtype float32".split()
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "OMP_NUM_THREADS": "1"}
    log = tmp_path_factory.mktemp("serve") / "log"
    with log.open("w") as output:
        command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model, *flags]
        process = psutil.Popen(command, env=os.environ | quiet, stdout=output, stderr=subprocess.STDOUT)
    try:
        while not any(each.status == "LISTEN" for each in process.net_connections("tcp")):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        for member in family(process) if process.poll() is None else []:
            member.kill()
        process.wait()


async def test_a_real_server_streams_counts_and_refuses(bench, served):
    client = bench.client(served)
    await client.open()
    done = await bench.call(client, temperature=0, ignore_eos=True)
    assert len(done.pieces) > 1 and "".join(done.pieces) == done.reply.text
    assert done.meter.input_tokens > 10 and 1 < done.meter.output_tokens <= 16
    with pytest.raises(ags.LlmError, match=r"422: .*no_such_field"):
        await bench.call(client, no_such_field=1)
    with pytest.raises(InputError, match="has no model 'huge'"):
        await bench.client(served, model="huge").open()


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()).decode("latin-1")


def test_a_run_on_a_real_server_stores_no_secret(served, cluster, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("MY_KEY", KEY)
    (tmp_path / "in.txt").write_text("What is the capital of France?\nName a colour.\n")
    flags = f"--api-key-env MY_KEY --inputs {tmp_path}/in.txt --max-tokens 10 --policy fcfs --json"
    out = tmp_path / "out"
    assert main(["run", "chat", "--llm", f"{served}?token=hunter2", "--out", str(out), *flags.split()]) == 0
    printed = capfd.readouterr()
    summary = json.loads(printed.out)
    assert summary["environment"]["llm"] == f"{served}/v1"
    assert summary["runs"][0]["basis"] == "measured" and summary["runs"][0]["llm"]["ttft_s"]["p50"] > 0
    spans = [json.loads(line) for line in (out / "fcfs/spans.jsonl").read_text().splitlines()]
    assert [(span["kind"], span["node"]) for span in spans] == [("llm", served.removeprefix("http://"))] * 2
    everything = stored(out) + printed.out + printed.err
    assert "Paris" in everything and KEY not in everything and "hunter2" not in everything


async def answer(question):
    return await ags.generate(question, max_tokens=3)


async def test_faults_in_a_run_fail_only_their_own_requests(bench, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    busy = web.Response(status=429, headers={"Retry-After": "0.05"})
    stub = await bench.stub(busy, [KEY], web.Response(status=400, text=f"bad {KEY}"), ["a", ...], key=KEY)
    result = await asyncio.to_thread(
        ags.run, answer, list("abcd"), llm=stub.url, api_key_env="MY_KEY", concurrency=1, out=tmp_path
    )
    assert [request.status for request in result.requests] == ["completed", "failed", "failed", "completed"]
    assert [span.status for span in result.spans[:2]] == ["failed", "completed"]
    assert result.spans[1].start_s - result.spans[0].end_s >= 0.05
    assert "bad [hidden]" in stored(tmp_path) and KEY not in stored(tmp_path)


async def test_the_embedded_engine_stands_in_for_a_server_that_is_down(bench, cluster):
    down = await bench.stub(up=False)
    with pytest.raises(InputError, match="local needs --fallback-model"):
        ags.Runtime(llm=down.url, fallback_llm="local")
    fallback = {"fallback_llm": "local", "fallback_model": DEFAULT_MODEL, "fallback_cap": 1}
    result = await asyncio.to_thread(ags.run, answer, ["Hi", "Hello"], llm=down.url, **fallback)
    assert all(request.status == "completed" and "fallback" in request.marks for request in result.requests)
    assert all(result.outputs) and result.environment["fallback"]["model"] == DEFAULT_MODEL
    assert "The fallback took 2 of 2 LLM calls" in " ".join(result.summary["notes"])


def test_the_command_says_at_once_that_a_server_is_unreachable(bench, tmp_path, capsys):
    down = bench.run(bench.stub(up=False))
    assert main(["run", "chat", "--llm", down.url, "--out", str(tmp_path / "out")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{down.url} cannot be reached: Connection refused" in line

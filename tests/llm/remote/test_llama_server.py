"""A real llama-server with SmolLM2. It has no network: the tests reach it through a Unix socket."""

import asyncio
import json
import shutil
import subprocess
import tempfile
import time
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import pytest
from aiohttp import ClientError, ClientSession, UnixConnector

import agentsched as ags
from agentsched.cli.main import main
from agentsched.experiments.benchmarks._serve_gguf import cached_gguf

pytestmark = [
    pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server, which .ci/run installs"),
    pytest.mark.usefixtures("cluster"),
]

KEY = "sk-llama-0123456789abcdef"


async def is_ready(socket):
    with suppress(ClientError):
        async with ClientSession(connector=UnixConnector(socket)) as session:
            return (await session.get("http://localhost/health")).ok
    return False


@pytest.fixture(scope="module")
def llama(offline):
    """The socket of a server with one slot, so that a second call queues."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        socket = f"{folder}/llama.sock"
        flags = f"--host {socket} --api-key {KEY} --metrics --parallel 1 --ctx-size 2048 --threads 1"
        command = [*offline, "llama-server", "--model", cached_gguf(), *flags.split()]
        with subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT) as process:
            try:
                while not asyncio.run(is_ready(socket)):
                    assert process.poll() is None, Path(log.name).read_text()
                    time.sleep(0.1)
                yield socket
            finally:
                process.kill()


@asynccontextmanager
async def forwarded(socket):
    """A URL on loopback for the socket."""

    async def copy(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def connect(reader, writer):
        inner_reader, inner_writer = await asyncio.open_unix_connection(socket)
        await asyncio.gather(copy(reader, inner_writer), copy(inner_reader, writer))

    with closing(await asyncio.start_server(connect, "127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.fixture(autouse=True)
def llama_key(monkeypatch):
    monkeypatch.setenv("LLAMA_KEY", KEY)


async def test_it_answers_under_any_name_and_its_queue_is_seen(bench, llama):
    async def ask(max_tokens):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        return await ags.chat(question, max_tokens=max_tokens, temperature=0)

    async def queue_behind_a_long_call(_):
        calls = [
            asyncio.ensure_future(ags.generate("Hi", max_tokens=2000, ignore_eos=True)) for _ in range(3)
        ]
        await asyncio.sleep(3.5)
        for call in calls:
            call.cancel()

    async with forwarded(llama) as url:
        with pytest.raises(ags.InputError, match="pass --api-key-env NAME"):
            await ags.Runtime(llm=url, model="mine").__aenter__()
        options = {"llm": url, "api_key_env": "LLAMA_KEY"}
        result = await asyncio.to_thread(ags.run, ask, [None, 2], model="mine", **options)
        queued = await asyncio.to_thread(ags.run, queue_behind_a_long_call, [None], **options)
    whole, cut = result.outputs
    assert "Paris" in whole.text and whole.finish_reason == "stop"
    assert (cut.finish_reason, cut.output_tokens) == ("length", 2)
    assert whole.model == result.environment["model"] == "smollm2-135m.gguf"
    assert "reported 2 calls waiting" in str(queued.summary["notes"])


async def test_no_policy_finds_the_prompts_of_another_in_the_cache(bench, llama, tmp_path):
    (tmp_path / "in.txt").write_text(f"{'Bees visit the clover. ' * 40}Who visits?\n" * 2)
    flags = f"--api-key-env LLAMA_KEY --inputs {tmp_path}/in.txt --max-tokens 2 --concurrency 1"
    async with forwarded(llama) as url:
        command = f"run chat --llm {url} {flags} --policy fcfs,auto --out {tmp_path}/out"
        assert await asyncio.to_thread(main, command.split()) == 0
    for policy in ("fcfs", "auto"):
        lines = (tmp_path / "out" / policy / "spans.jsonl").read_text().splitlines()
        first, repeat = (span["cached_tokens"] / span["input_tokens"] for span in map(json.loads, lines))
        assert first < 0.2 and repeat > 0.9

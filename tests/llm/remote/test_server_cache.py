"""What can be done about a KV cache that is a server's own."""

import pytest

from agentsched.config.options import Options
from agentsched.core.errors import InputError
from agentsched.core.kv_history import KvHistory
from agentsched.llm.backend import CallMeter
from agentsched.llm.remote.gauges import read_load

URL = "http://127.0.0.1:9/v1"


def vllm(usage, blocks=100):
    size = f'vllm:cache_config_info{{block_size="16",num_gpu_blocks="{blocks}"}} 1.0'
    return f"vllm:kv_cache_usage_perc {usage}\n{size}\n"


@pytest.mark.parametrize(
    ("lines", "tokens"),
    [
        (
            ['vllm:cache_config_info{block_size="16",num_gpu_blocks="10",gpu="a,b"} 1.0'],
            160,
        ),
        (['vllm:cache_config_info{block_size="16",num_gpu_blocks="None"} 1.0'], None),
        (['vllm:cache_config_info{block_size="4",kv_cache_size_tokens="900",num_gpu_blocks="10"} 1.0'], 900),
        ([f'vllm:cache_config_info{{block_size="2",engine="{n}",num_gpu_blocks="5"}} 1' for n in (0, 1)], 20),
        ([f'sglang:max_total_num_tokens{{tp_rank="{n}"}} 5e+02' for n in (0, 1)], 500),
        ([f'sglang:max_total_num_tokens{{dp_rank="{n}",tp_rank="0"}} 500.0' for n in (0, 1)], 1000),
        (["sglang:max_total_num_tokens 1e999"], None),
    ],
)
def test_the_size_of_the_cache(lines, tokens):
    assert read_load("\n".join(["vllm:num_requests_waiting 0", *lines])).kv_tokens == tokens


async def test_the_size_is_known_before_the_first_call(bench):
    client = bench.client(await bench.stub(metrics=vllm(0.5, 100)), await bench.stub(metrics=vllm(0.25, 300)))
    await client.open()
    assert client.pressure()[:3] == (None, 2000 / 6400, 6400)


@pytest.mark.parametrize(
    ("sticky", "usages", "calls"),
    [(True, (0.8, 0), [4, 0]), (True, (0.9, 0), [1, 3]), (True, (0.9, 0.9), [4, 0]), (False, (0, 0), [2, 2])],
)
async def test_a_sticky_program_returns_unless_its_replica_is_overloaded(bench, sticky, usages, calls):
    stubs = [await bench.stub(metrics=vllm(usage)) for usage in usages]
    client, kv_history = bench.client(*stubs), KvHistory(0, sticky)
    await client.open()
    for _ in range(4):
        await bench.once(client, CallMeter(kv_history=kv_history))
    assert [len(stub.bodies) for stub in stubs] == calls


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"llm": URL, "kv": "ttl"}, "an HTTP server decides that itself"),
        ({"llm": URL, "kv": "workflow", "fallback_llm": "local"}, "an HTTP server decides that itself"),
        ({"llm": URL, "prefix_cache": False}, "a server has its own setting"),
        ({"llm": "emulated", "kv": "ttl", "fallback_llm": URL}, "leave out --fallback-llm"),
        ({"llm": "emulated", "kv": "ttl", "prefix_cache": False}, "prefix cache is off"),
        ({"kv": "tll"}, "ttl"),
        ({"kv_core_wait": False}, "without --kv ttl"),
        ({"prefix_cache": "no"}, "True or False"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(InputError, match=cause):
        Options.of(options)

import pytest

import agentsched as ags

pytestmark = pytest.mark.usefixtures("cluster")

KEY = "sk-test-0123456789abcdef"
GAUGE = "vllm:num_requests_waiting 0\n"


@pytest.fixture(autouse=True)
def openai_key(no_keys_or_proxies, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")


def keyed_paths(stub):
    return {request.path for request in stub.requests if KEY in request.headers.get("Authorization", "")}


async def call_twice(**options):
    async with ags.Runtime("fcfs", **options) as runtime:
        assert [await runtime.submit(ags.generate, "Hi") for _ in range(2)] == ["ok", "ok"]


async def test_unnamed_the_key_goes_only_to_the_url_in_openai_base_url(bench, monkeypatch):
    based, replica, fallback = [await bench.stub(metrics=GAUGE) for _ in range(3)]
    based.key = KEY
    monkeypatch.setenv("OPENAI_BASE_URL", f"{based.url}/")
    await call_twice(llm=f"{based.url},{replica.url}", fallback_llm=fallback.url)
    assert keyed_paths(based) == {"/v1/models", "/v1/chat/completions"}
    assert replica.bodies and not keyed_paths(replica) and not keyed_paths(fallback)


async def test_a_named_key_goes_to_metrics_only_where_that_asks_for_it(bench):
    locked, open_, fallback = [await bench.stub(metrics=GAUGE) for _ in range(3)]
    locked.key = KEY
    await call_twice(llm=f"{locked.url},{open_.url}", api_key_env="OPENAI_API_KEY", fallback_llm=fallback.url)
    assert keyed_paths(open_) == {"/v1/models", "/v1/chat/completions"}
    assert keyed_paths(locked) == {*keyed_paths(open_), "/metrics"} and not keyed_paths(fallback)


async def test_a_401_says_what_to_pass(bench):
    locked, open_ = await bench.stub(key=KEY), await bench.stub()
    with pytest.raises(ags.InputError, match="pass --api-key-env NAME"):
        await call_twice(llm=locked.url)
    with pytest.raises(ags.InputError, match="pass --fallback-api-key-env NAME"):
        await call_twice(llm=open_.url, fallback_llm=locked.url)
    await call_twice(llm=open_.url, fallback_llm=locked.url, fallback_api_key_env="OPENAI_API_KEY")
    assert keyed_paths(locked) and not keyed_paths(open_)

import pytest

from agentsched.core.errors import InputError
from agentsched.llm.remote.endpoint import parse_endpoints
from agentsched.runtime.backends import check_servers
from agentsched.runtime.options import Options

URL = "http://gpu.test:8000"


@pytest.mark.parametrize(
    ("url", "base", "metrics"),
    [
        (URL, f"{URL}/v1", f"{URL}/metrics"),
        (f" {URL.upper()}/v1/ ", f"{URL}/v1", f"{URL}/metrics"),
        (f"{URL}/v1/chat/completions", f"{URL}/v1", f"{URL}/metrics"),
        (f"{URL}/team", f"{URL}/team/v1", f"{URL}/team/metrics"),
        (f"{URL}/v1beta/openai", f"{URL}/v1beta/openai", f"{URL}/metrics"),
        ("https://u:p,w@[::1]:9/v1?k=a,b", "https://[::1]:9/v1", "https://[::1]:9/metrics?k=a,b"),
    ],
)
def test_urls_as_people_write_them(url, base, metrics):
    (endpoint,) = parse_endpoints("llm", url)
    assert (endpoint.base, endpoint.metrics_url) == (base, metrics)


def test_only_other_hosts_go_through_the_proxy(monkeypatch):
    monkeypatch.setenv("http_proxy", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", "near.test")
    endpoints = parse_endpoints("llm", f"{URL}, http://near.test,http://localhost:1,http://[::1]:1")
    assert [endpoint.proxy() for endpoint in endpoints] == ["http://proxy.test:3128", None, None, None]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"llm": "me:hunter2@gpu.test:8000"}, "begins with http://"),
        ({"llm": "http://me:hunter2/x@gpu.test"}, "percent-encoded"),
        ({"llm": "http://gpu.test:port?key=hunter2"}, "must be URLs"),
        ({"llm": f"{URL},other.test:1"}, "must be URLs"),
        ({"llm": f"{URL},{URL}/v1"}, "twice"),
        ({"llm": "emulatd"}, "Did you mean 'emulated'"),
        ({"llm": URL, "api_key_env": "NOT_SET_ANYWHERE"}, "NOT_SET_ANYWHERE is not set"),
        ({"llm": URL, "api_key_env": "sk_hunter2"}, "that variable is not set"),
        ({"llm": URL, "gpus": 2}, "modelled GPU"),
        ({"llm": URL, "max_seqs": 2}, "own setting"),
        ({"llm": URL, "llm_timeout_s": 0}, "above 0"),
        ({"llm": URL, "fallback_cap": 2}, "without --fallback-llm"),
        ({"llm": URL, "fallback_llm": "local", "fallback_cap": 0}, "at least 1"),
        ({"llm": URL, "fallback_llm": "cpu"}, "unknown fallback_llm"),
        ({"fallback_llm": URL}, "without --llm URL"),
    ],
)
def test_bad_options_name_the_cause_and_no_secret(options, cause):
    with pytest.raises(InputError, match=cause) as caught:
        Options(**options)
    assert "hunter2" not in str(caught.value)


async def test_each_server_gets_only_its_own_key(bench, monkeypatch):
    first, second = await bench.stub(), await bench.stub()
    monkeypatch.setenv("OPENAI_API_KEY", "one\n")
    monkeypatch.setenv("OTHER_KEY", "two")
    for variable, sent in ((None, None), ("OTHER_KEY", "Bearer two")):
        await check_servers(Options(llm=first.url, fallback_llm=second.url, fallback_api_key_env=variable))
        assert first.requests[-1].headers["Authorization"] == "Bearer one"
        assert second.requests[-1].headers.get("Authorization") == sent

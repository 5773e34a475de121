import pytest

from agentsched.config.options import Options
from agentsched.core.errors import InputError
from agentsched.llm.remote.endpoint import parse_endpoints
from agentsched.runtime.backends import fallback_key, server_key
from agentsched.runtime.preflight import checked_options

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
        checked_options(Options, options)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        ("https://api.openai.com/v1", True),
        ("https://EU.api.openai.com:443", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com:8443/v1", False),
        ("https://api.openai.com.gpu.test/v1", False),
        ("https://api.openai.com@gpu.test/v1", False),
        ("https://gpu.test/api.openai.com", False),
    ],
)
def test_only_openai_itself_gets_its_key_unasked(monkeypatch, url, sent):
    """The choice is made without a connection, which is why this asks the options and runs nothing."""
    monkeypatch.setenv("OPENAI_API_KEY", "one")
    options, (server,) = Options(llm=url, fallback_llm=url), parse_endpoints("llm", url)
    assert bool(server_key(options, server)) == bool(fallback_key(options, server)) == sent

import importlib.util
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

uvicorn = pytest.importorskip("uvicorn")
pytest.importorskip("fastapi")
parser = pytest.importorskip("prometheus_client.parser")

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "fastapi_service.py"


def until(condition, limit_s=60):
    end_s = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < end_s
        time.sleep(0.02)


@pytest.fixture(scope="module")
def service(cluster):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGENT_LLM", "emulated:rtx4090-llama-3.1-8b")  # Slow enough to overload.
        patch.setenv("AGENT_MAX_QUEUE", "1")
        spec = importlib.util.spec_from_file_location("fastapi_service", EXAMPLE)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    server = uvicorn.Server(uvicorn.Config(module.app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            until(lambda: server.started or not thread.is_alive())
            assert server.started
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with httpx2.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def test_a_plain_answer(service):
    answer = service.get("/primes/1000").json()
    assert (answer["primes"], len(answer["comment"].split())) == (168, 64)
    assert service.get("/primes/1").status_code == 422


def test_a_streamed_answer(service):
    with service.stream("GET", "/primes/1000/stream") as response:
        pieces = list(response.iter_text())
    assert len("".join(pieces).split()) == 64
    assert len(pieces) > 1


@pytest.mark.parametrize("path", ["/primes/1000", "/primes/1000/stream"])
def test_overload_is_a_503(service, path):
    with ThreadPoolExecutor(32) as pool:
        responses = list(pool.map(service.get, [path] * 32))
    assert {response.status_code for response in responses} == {200, 503}
    assert all(r.headers["retry-after"] == "1" for r in responses if r.status_code == 503)


def test_hanging_up_cancels_the_request(service):
    with service.stream("GET", "/primes/1000/stream") as response:
        next(response.iter_text())
    until(lambda: service.get("/stats").json()["in_service"] == 0)
    assert service.get("/stats").json()["counts"]["cancelled"] == 1


def test_statistics_and_metrics_count_a_request(service):
    def completed():
        families = parser.text_string_to_metric_families(service.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == "agentsched_requests_total"]
        return sum(sample.value for sample in samples if sample.labels["status"] == "completed")

    before = completed()
    service.get("/primes/10")
    assert completed() == before + 1 == service.get("/stats").json()["counts"]["completed"]

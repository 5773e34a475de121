import pytest

from agentsched.attention._backend import ISA_VARIABLE, backend


@pytest.fixture
def force_isa(monkeypatch):
    def force(name):
        monkeypatch.setenv(ISA_VARIABLE, name)
        backend.cache_clear()

    yield force
    backend.cache_clear()


@pytest.fixture
def extension(force_isa):
    """The compiled module. A build that is missing or broken fails the test, and does not skip it."""
    force_isa("")
    assert backend().extension is not None, backend().name
    return backend().extension


@pytest.fixture(params=["avx512", "avx2", "portable", "sdpa"])
def every_backend(request, extension, force_isa):
    if request.param not in [*extension.supported_isas(), "sdpa"]:
        pytest.skip(f"this CPU has no {request.param}")
    force_isa(request.param)
    return request.param

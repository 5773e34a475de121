import pytest

from agentsched.workloads.swe_agent.scratch import Scratch
from agentsched.workloads.swe_agent.shell import find_bwrap


@pytest.fixture
def scratch():
    made = Scratch.create()
    yield made
    made.remove()
    assert not made.root.exists()


@pytest.fixture(scope="session")
def bwrap():
    path, problem = find_bwrap()
    if path is None:
        pytest.skip(problem)
    return path

import os
import shutil
import subprocess

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cluster():
    """Keeps one private Ray up for the tests that ask, which saves each of them its start."""
    from agentsched.runtime.cluster import keep_up

    with keep_up():
        yield


@pytest.fixture(scope="session")
def offline():
    """The start of a command line that runs the rest in a network namespace with loopback alone."""
    unshare = ["unshare", "--net"] + ([] if os.geteuid() == 0 else ["--map-root-user"])
    prefix = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("needs unshare, ip, and the right to make a network namespace")
    return prefix

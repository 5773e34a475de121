import pytest

from agentsched.cli.main import main
from agentsched.formats.results import ResultFolder
from agentsched.metrics.records import RequestRecord, Span
from agentsched.metrics.summary import Tally

SCENARIO = """
format = 1
system = { cores = 4 }
load = { requests = 60, rate = 3.0 }

[[class]]
name = "agent"
share = 2
steps = [
  { parallel = [[{ tool = "fetch", wait_s = 0.4 }], [{ tool = "index", cpu_s = { mean = 1.2, cv = 0.5 } }]] },
  { input_tokens = 400, output_tokens = 40 },
]

[[class]]
name = "chat"
steps = [{ input_tokens = 300, output_tokens = 100 }]
"""


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """A folder with two policies and its report. Copy it before changing it."""
    (scenario := tmp_path_factory.mktemp("report") / "mix.toml").write_text(SCENARIO)
    out = scenario.with_name("out")
    assert main(["simulate", str(scenario), "--policy", "fcfs,auto", "--out", str(out)]) == 0
    assert main(["report", str(out)]) == 0
    return out


@pytest.fixture
def store(tmp_path):
    """Writes records as a finished run does, and gives the folder."""

    def write(records, environment=None, policy="fcfs", **extra):
        with ResultFolder(tmp_path / "stored") as folder:
            tally, log = Tally(), folder.log(policy)
            for sink in (tally, log):
                for record in records:
                    assert isinstance(record, RequestRecord | Span)
                    (sink.add_span if isinstance(record, Span) else sink.add_request)(record)
            run = tally.summary(policy, "measured", 2, None) | {"notes": [], **extra}
            folder.add(run, {"cores": 2, **(environment or {})})
        return folder.path

    return write

"""What follows from one declaration: the flag, the keyword, the scenario key, the check and the record."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest

import agentsched as ags
from agentsched.cli import flags
from agentsched.cli.main import main
from agentsched.config import reference
from agentsched.config.option_group import declarations
from agentsched.config.options import Options, ServiceOptions
from agentsched.config.sim_options import SimulateOptions
from agentsched.core.declarations import AppliesWhen, Number, Option
from agentsched.formats.traces.step_builder import DEFAULT_CPU_SHARE
from agentsched.gpu import profile, size
from agentsched.llm.hub import DEFAULT_MODEL
from agentsched.llm.remote import keys
from agentsched.runtime import resuming
from agentsched.runtime.orders import RunPlan
from agentsched.scenario.arrivals import Load

URL = "http://me:hunter2@127.0.0.1:1/v1"


def test_the_reference_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "options.md"
    assert page.read_text() == reference.page(), "run python -m agentsched.config.reference > docs/options.md"


@pytest.mark.parametrize(
    ("name", "default"),
    [
        ("gpu", profile.DEFAULT),
        ("model", DEFAULT_MODEL),
        ("api_key_env", keys.OPENAI_VARIABLE),
        ("fallback_api_key_env", keys.FALLBACK_VARIABLE),
        ("prefill_gflops", f"{size.GFLOPS:g}"),
        ("transfer_gbs", f"{size.TRANSFER_GBS:g}"),
        ("cpu_share", f"{DEFAULT_CPU_SHARE:g}"),
    ],
)
def test_help_names_the_default_that_a_higher_layer_fills_in(name, default):
    (found,) = {
        each for model in (Options, SimulateOptions) for each in declarations(model) if each.name == name
    }
    assert found.default_text.split(",")[0] == default


def test_a_new_field_gets_a_flag_a_check_and_a_note():
    class WithPatience(Options):
        """Patience."""

        patience_s: Annotated[
            float, Number(most=9), Option("how long to wait"), AppliesWhen("a server", lambda run: run.llm)
        ] = 1.0

    flags.add_options(parser := flags.Parser("run", None), WithPatience)
    assert re.search(
        r"Patience:\s+--patience SECONDS\s+how long to wait \(default: 1\)", parser.format_help()
    )
    options = WithPatience.of(flags.keywords(parser.parse_args(["--patience", "2"]), WithPatience))
    assert options.patience_s == 2
    assert options.notes([]) == ["patience_s (--patience) has no effect without a server."]
    with pytest.raises(ags.InputError, match="--patience: must be a number at least 0 and at most 9"):
        parser.parse_args(["--patience", "10"])
    with pytest.raises(ags.InputError, match="patience_s must be a number at least 0 and at most 9, not 10"):
        WithPatience.of({"patience_s": 10})


NEW_POLICY = """
import dataclasses, typing
from agentsched.core.declarations import Option, Whole, check_fields
from agentsched.policies.fcfs import Fcfs

@dataclasses.dataclass(frozen=True, kw_only=True)
class Narrow:
    name: typing.ClassVar[str] = "narrow"
    lanes: typing.Annotated[int, Whole(), Option("requests at once")] = 1

    def __post_init__(self):
        check_fields(self)

    def build(self, setting):
        return Fcfs(n_max=self.lanes).build(setting)
"""
SCENARIO = """
format = 1
system.cores = 2
load.requests = 2
policy = { name = "narrow", lanes = 3 }
class = [{ name = "a", steps = { tool = "t", cpu_s = 1 } }]
"""


def test_a_new_policy_is_one_file(tmp_path):
    (tmp_path / "narrow.py").write_text(NEW_POLICY)
    (tmp_path / "s.toml").write_text(SCENARIO)
    code = (
        "from agentsched import policies; policies.__path__.append('.');"
        "from agentsched.cli.main import main;"
        "main(['simulate', 's.toml', '--out', 'key']);"
        "main(['simulate', 's.toml', '--out', 'flag', '--lanes', '5'])"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    runs = [json.loads((tmp_path / out / "summary.json").read_text())["runs"] for out in ("key", "flag")]
    assert [run["limits"] for (run,) in runs] == [{"n_max": 3}, {"n_max": 5}]


def test_numbers_and_paths_become_plain_values():
    given = {"cores": np.int64(1), "llm": "emulated", "gpus": 2.0, "gpu": Path("a.toml"), "kv": None}
    plain = Options.of(given).given()
    assert plain == {"cores": 1, "llm": "emulated", "gpus": 2, "gpu": "a.toml"}
    assert {type(value) for value in plain.values()} == {int, str}


@pytest.mark.parametrize("value", [True, float("nan"), float("inf"), "2", 1.5, 0, [1], -(10**400)])
@pytest.mark.parametrize("take", [ags.Runtime, lambda **given: ags.simulate("chat", **given)])
def test_a_count_is_checked_alike_for_real_and_simulated_runs(take, value):
    with pytest.raises(ags.InputError, match=r"^max_seqs must be a whole number of at least 1, not "):
        take(max_seqs=value)


@pytest.mark.parametrize("name", ["cores", "kv", "prefix_cache", "llm_retries", "attention", "speculate"])
@pytest.mark.parametrize("value", [URL, [URL]])
def test_no_message_repeats_a_password(name, value):
    with pytest.raises(ags.InputError, match=name) as caught:
        Options.of({name: value})
    assert "hunter2" not in str(caught.value)


def test_none_is_no_limit_for_the_queue():
    assert [ServiceOptions.of(given).max_queue for given in ({}, {"max_queue": None})] == [1024, None]


def test_records_hold_every_option_but_no_url_and_nothing_that_cannot_apply():
    options = Options.of(
        {"llm": URL, "fallback_llm": URL, "model": "m", "llm_retries": 0, "attention": "sdpa"}
    )
    recorded = options.recorded()
    assert recorded.keys() == Options.model_fields.keys() - {"llm", "fallback_llm"}
    assert (recorded["llm_retries"], recorded["fallback_cap"], recorded["attention"]) == (0, 4, None)
    assert resuming.job(RunPlan([], Load(), [], False), options, True)["begun_with"] == {
        "fixed": {"llm": "http", "store_text": True, "model": "m"},
        "free": {"attention": "sdpa", "llm_retries": 0},
    }
    assert "hunter2" not in repr(options)


def test_a_simulation_records_its_options(capsys):
    assert main(["simulate", "chat", "--requests", "2", "--smt", "1.5", "--trim-share", "0.5", "--json"]) == 0
    environment = json.loads(capsys.readouterr().out)["environment"]
    assert (environment["smt"], environment["trim_share"], environment["kv"]) == (1.5, 0.5, "lru")

import contextlib
import copy
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agentsched as ags
from agentsched.formats.scenario_file import parse_scenario

GOOD = """format = 1
[system]
cores = 4
[load]
requests = 5
rate = 2.0
[[class]]
name = "web"
steps = [{ tool = "a", cpu_s = { mean = 1.0, cv = 0.3 } }, { input_tokens = 600, output_tokens = 10 }]
[[class]]
name = "chat"
steps = [{ repeat = 2, steps = [{ input_tokens = { min = 1, max = 9 }, output_tokens = { values = [3] } }] }]
"""


def test_a_class_with_no_tool_is_gpu_heavy_unless_it_says_otherwise():
    def kinds(text):
        return [entry.kind for entry in parse_scenario(tomllib.loads(text), "", Path()).classes]

    assert kinds(GOOD) == ["cpu", "gpu"]
    assert kinds(GOOD + 'kind = "cpu"') == ["cpu", "cpu"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("cores", "core", "[system]: unknown key 'core'. Did you mean 'cores'?"),
        ("cpu_s", "cpus", "class 'web', step 1: unknown key 'cpus'. Did you mean 'cpu_s'?"),
        ("cv =", "sd =", "step 1, cpu_s: unknown key 'sd'"),
        ("format = 1", "format = 2", "its format is 2"),
        ("format = 1", "", "it has no format"),
        ("cores = 4", "cores = 0", "cores must be a whole number from 1"),
        ("mean = 1.0", "mean = -1.0", "mean must be a number at least 0"),
        ("mean = 1.0", "mean = nan", "not nan"),
        ("rate = 2.0", "rate = inf", "not inf"),
        ("rate = 2.0", "rate = 2.0\nconcurrency = 2", "not both"),
        ("requests = 5", "requests = 99999999999", "from 1 to 10,000,000"),
        ("min = 1", "min = 10", "min is above max"),
        ('"chat"', '"web"', "two classes are named 'web'"),
        ('tool = "a",', 'tool = "a", input_tokens = 1,', "input_tokens does not belong in a step with tool"),
        ("[load]", "[load", "not valid TOML"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_place(tmp_path, old, new, cause):
    (path := tmp_path / "s.toml").write_text(GOOD.replace(old, new))
    with pytest.raises(ags.InputError) as error:
        ags.simulate(path)
    assert cause in str(error.value) and str(path) in str(error.value)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


DOCUMENT = tomllib.loads(GOOD)
ODD = st.sampled_from(
    [0, -1, 1, 0.5, 1e-300, 1e300, 10**30, float("nan"), True, "", "x", [], [[]], {}, {"mean": 0}]
)


@settings(max_examples=400)
@given(st.sampled_from(list(places(DOCUMENT))[1:]), ODD)
def test_any_damaged_value_is_refused_or_accounted_for(place, value):
    parent = document = copy.deepcopy(DOCUMENT)
    for key in place[:-1]:
        parent = parent[key]
    parent[place[-1]] = value
    with contextlib.suppress(ags.InputError):
        counts = ags.simulate(document).summary["counts"]
        assert counts["offered"] == counts["completed"] + counts["rejected"] > 0

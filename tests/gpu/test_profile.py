import math

import pytest

from agentsched.core.errors import InputError
from agentsched.gpu.profile import DEFAULT, StepTime, dump_profile, load_profile, preset_names


def test_a_step_is_the_sum_of_its_terms():
    step = StepTime(1, 2, 3, 4, 5, moe_s=6, moe_tokens=20, overlap_tokens=7)
    assert step.step_s(10, 100, 30, 1000) == pytest.approx(
        1 + 20 + 300 + 4 * 23 + 5000 + 6 * (1 - math.exp(-2))
    )


def test_presets_survive_a_round_trip(tmp_path):
    assert DEFAULT in preset_names()
    for name in preset_names():
        (tmp_path / "gpu.toml").write_text(dump_profile(load_profile(name)))
        assert load_profile(tmp_path / "gpu.toml") == load_profile(name)


def test_an_unknown_preset_suggests_the_nearest():
    with pytest.raises(InputError, match=f"Did you mean '{DEFAULT}'"):
        load_profile(DEFAULT[:-1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no `format = 1`"),
        ("format = ", "not valid TOML"),
        ("format = 2", "format 2 is not supported"),
        ("format = 1", "step is missing"),
        ("format = 1\nstep = 3", "step must be a table"),
        ("format = 1\n[step]", "must take some time"),
        ("format = 1\nstep.base_s = nan", "step.base_s must be a finite"),
        ("format = 1\nstep.base_s = -1", "step.base_s must be a finite"),
        ("format = 1\nstep.base = 1", "Did you mean 'step.base_s'"),
        ("format = 1\nstep.base_s = 1\nmax_seqs = 0", "max_seqs must be"),
        (
            "format = 1\nstep.base_s = 1\nfitted = {batch=[2,1], input_tokens=[1,2], context=[1,2]}",
            "least, most",
        ),
    ],
)
def test_refuses(tmp_path, text, message):
    (tmp_path / "gpu.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_profile(tmp_path / "gpu.toml")

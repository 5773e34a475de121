import json

import pytest

from agentsched import InputError
from agentsched.cli.calibrate import main
from agentsched.gpu.profile import load_profile


@pytest.fixture
def sweep(tmp_path):
    rows = [
        f"{gpu},{n},100,200,30,{base_ms + n / 10}"
        for gpu, base_ms in (("fast", 5), ("slow", 20))
        for n in (1, 8, 16, 32)
    ]
    path = tmp_path / "sweep.csv"
    path.write_text("\n".join(["gpu,concurrency,input_tokens,output_tokens,ttft_ms,tpot_ms", *rows]))
    return str(path)


def test_it_writes_the_chosen_series_and_replaces_a_file_only_when_told(sweep, tmp_path, capsys):
    out = tmp_path / "gpu.toml"
    assert main([sweep, "--series", "slow", "--out", str(out), "--json", "--max-seqs", "40"]) == 0
    assert json.loads(capsys.readouterr().out)["held_out_error"]["median_tpot"] < 0.02
    with pytest.raises(InputError, match="--force"):
        main([sweep, "--series", "1", "--out", str(out)])
    assert load_profile(out).max_seqs == 40
    assert load_profile(out).step.step_s(1, 200) == pytest.approx(0.0201, rel=0.03)

    main([sweep, "--series", "1", "--out", str(out), "--force"])
    assert "Median TPOT error" in capsys.readouterr().out
    assert load_profile(out).step.step_s(1, 200) == pytest.approx(0.0051, rel=0.03)


def test_several_series_need_a_choice(sweep, capsys):
    with pytest.raises(InputError, match=r"2 series .* differ in gpu.*--series"):
        main([sweep])
    main([sweep, "--list"])
    assert "2  slow" in capsys.readouterr().out


def test_the_input_is_never_replaced(sweep):
    with pytest.raises(InputError, match="files to read"):
        main([sweep, "--series", "1", "--out", sweep, "--force"])

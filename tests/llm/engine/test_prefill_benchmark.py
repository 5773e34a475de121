import json

import pytest
import torch

from agentsched.cli.main import main
from agentsched.experiments.benchmarks import prefill
from agentsched.host import cores


def test_bfloat16_has_an_error_and_the_process_is_left_as_it_was(llama, capsys):
    before = cores.allowed_cpus(), torch.get_num_threads()
    flags = ["--only", "bfloat16", "--only", "pinning", "--lengths", "40", "--rounds", "1", "--threads", "1"]
    assert main(["bench", "prefill", "--model", str(llama), *flags, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (cores.allowed_cpus(), torch.get_num_threads()) == before
    cache, compute = report["bfloat16"]["cases"].values()
    assert 2**-11 < cache["cache_error"] < 2**-8, "bfloat16 keeps 8 bits"
    assert cache["cache_error"] < compute["cache_error"] and 0 < cache["mean_kl"] < compute["mean_kl"]
    assert (report["bfloat16"]["tokens"], report["latency"]) == (40, None)
    assert ("unpinned" in prefill.render(report)) == (cores.usable_cores() > 1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--lengths", "8,x"], "--lengths"), (["--threads", "9999"], "can use only"), ([], "model's context")],
)
def test_bad_input_names_its_cause(llama, capsys, flags, cause):
    assert main(["bench", "prefill", "--model", str(llama), *flags]) == 2
    assert cause in capsys.readouterr().err

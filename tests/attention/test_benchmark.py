import argparse
import json

import pytest
import torch

from agentsched.attention import kernel_name
from agentsched.core.errors import InputError
from agentsched.experiments.benchmarks import attention as benchmark


def measure(*argv):
    parser = argparse.ArgumentParser()
    benchmark.add_arguments(parser)
    return benchmark.measure(parser.parse_args(argv))


def test_a_report_survives_json_and_renders():
    threads = torch.get_num_threads()
    report = measure("--shapes", "4/2/16,2/2/8", "--lengths", "17,40", "--rounds", "2", "--threads", "1")
    report = json.loads(json.dumps(report))
    assert (report["basis"], report["kernel"], report["threads"]) == ("measured", kernel_name(), 1)
    assert [(case["dim"], case["length"]) for case in report["cases"]] == [
        (16, 17),
        (16, 40),
        (8, 17),
        (8, 40),
    ]
    assert all(case["max_difference"] < 2e-5 for case in report["cases"])
    assert "4/2/16" in benchmark.render(report)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--shapes", "9/2/64"), ("--shapes", "9/3"), ("--lengths", "0"), ("--lengths", "a"), ("--rounds", "0")],
)
def test_a_bad_flag_is_named(flag, value):
    with pytest.raises(InputError, match=flag):
        measure(flag, value)

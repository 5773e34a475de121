import dataclasses
import json

import numpy as np
import pytest

from agentsched import InputError
from agentsched.formats.results import ResultFolder
from agentsched.metrics.records import RequestRecord


@dataclasses.dataclass
class Point:
    x: float


class Hostile:
    def __repr__(self):
        raise RuntimeError


def test_any_output_is_on_disk_at_once_as_strict_json(tmp_path):
    output = {
        "nan": float("nan"),
        1: np.arange(2),
        "point": Point(1.5),
        "odd": Hostile(),
        "text": "é\ud800\n",
    }
    with ResultFolder(tmp_path) as folder:
        folder.log("comb").add_request(
            RequestRecord(0, "rag", "cpu", "completed", 0.0, 0.0, 1.0, "q", output)
        )
        row = json.loads((tmp_path / "comb/requests.jsonl").read_text(), parse_constant=pytest.fail)
    assert row["class"] == "rag"
    assert row["output"] == {
        "nan": "nan",
        "1": [0, 1],
        "point": {"x": 1.5},
        "odd": "<Hostile>",
        "text": "é\ud800\n",
    }


def test_a_result_is_never_overwritten(tmp_path):
    with ResultFolder(tmp_path) as folder:
        folder.add({"policy": "comb"}, {})
    with pytest.raises(InputError, match="already holds a result"):
        ResultFolder(tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["runs"] == [{"policy": "comb"}]


def test_a_run_that_recorded_nothing_can_be_repeated_in_its_folder(tmp_path):
    with ResultFolder(tmp_path / "out") as folder:
        folder.log("comb")
    assert list(tmp_path.iterdir()) == []

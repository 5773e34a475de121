"""The shipped tasks: small programs with one bug each, tested against a slow or a standard reference."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from textwrap import indent

_TEST = """\
import bisect, collections, datetime, functools, itertools, math, random, statistics, unittest

from {name} import *


def case(rng):
    "The program's answer to a random problem, and the right answer."
{case}

class Test(unittest.TestCase):
    def test_random_cases(self):
        answers = [case(random.Random(seed)) for seed in range({rounds})]
        wrong = [f"{{got}} is not {{right}}"[:120] for got, right in answers if got != right]
        if wrong:
            self.fail(f"{{len(wrong)}} of {{len(answers)}} are wrong, such as: {{wrong[0]}}")
"""


@dataclass(frozen=True)
class Task:
    """Replacing `bug` with `fix` mends `program`. The test runs the function body `case`, `rounds` times."""

    name: str
    program: str
    bug: str
    fix: str
    case: str
    rounds: int

    @property
    def files(self) -> dict[str, str]:
        test = _TEST.format(name=self.name, case=indent(self.case, "    "), rounds=self.rounds)
        return {f"{self.name}.py": self.program, f"test_{self.name}.py": test}


@cache
def shipped_tasks() -> dict[str, Task]:
    tables = tomllib.loads(Path(__file__).with_name("tasks.toml").read_text(encoding="utf-8"))
    return {name: Task(name, **table) for name, table in tables.items()}

"""An Inspect evaluation with its bash tool in the local sandbox. Prints the answer to each argument."""

import json
import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

task = Task(
    dataset=[Sample(input=text) for text in sys.argv[1:]],
    solver=[use_tools(bash(timeout=60)), generate()],
    sandbox="local",
)
(log,) = eval(task, model="openai/scripted", display="none")
if log.status != "success":
    sys.exit(str(log.error))
print(json.dumps([sample.output.completion for sample in log.samples]))

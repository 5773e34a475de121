"""The file that `--inputs` names."""

import json
from typing import Any

from agentsched.core.errors import InputError
from agentsched.formats.text import read_text


def read_inputs(path: str) -> list[Any]:
    """One input for each line that is not blank: its text, or in a .jsonl file its JSON value."""
    as_json = path.lower().removesuffix(".gz").endswith(".jsonl")
    inputs = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if text := line.strip():
            try:
                inputs.append(json.loads(text) if as_json else text)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {number}: not JSON: {getattr(error, 'msg', error)}") from None
    if not inputs:
        raise InputError(f"{path} is empty: expected one input a line")
    return inputs

import ast
import re
from pathlib import Path

import nbformat
import pytest

import agentsched as ags
from agentsched.experiments.run_notebooks import execute

NOTEBOOKS = sorted((Path(__file__).parents[2] / "experiments/notebooks").glob("*.ipynb"))
each = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def test_the_notebooks_are_found():
    assert len(NOTEBOOKS) >= 7


@each
def test_it_runs_and_ends_with_an_answer(path):
    cells = [cell for cell in execute(path).cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert any("image/png" in output.get("data", ()) for output in outputs)
    answer = " ".join(out.get("text") or out.data.get("text/markdown", "") for out in cells[-1].outputs)
    assert re.search(r"\d", answer) and not re.search(r"\b(nan|inf|None)\b", answer)


@each
def test_it_is_small_and_uses_the_public_api_only(path):
    assert path.stat().st_size < 150_000
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import | ast.ImportFrom) and "agentsched" in (line := ast.unparse(node)):
            assert line == "import agentsched as ags"
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
            assert ast.unparse(node.value) != "ags" or node.attr in ags.__all__

import ast
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2] / "agentsched"
CLOCKS_AND_IO = {
    "time",
    "datetime",
    "asyncio",
    "threading",
    "os",
    "io",
    "pathlib",
    "socket",
    "subprocess",
    "logging",
}


@pytest.mark.parametrize("package", ["core", "policies"])
def test_it_imports_only_the_standard_library_and_no_clock_or_io(package):
    imported = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.split(".")[0])
    assert imported - sys.stdlib_module_names == {"agentsched"}
    assert not imported & CLOCKS_AND_IO

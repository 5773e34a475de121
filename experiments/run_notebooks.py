"""Run notebooks and store their outputs in place: `python experiments/run_notebooks.py NOTEBOOK...`."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config


def execute(path: Path) -> Any:
    """The notebook with new outputs, from a kernel of its own in an empty folder. A cell's error raises."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        # The kernel is reached through files in that folder, so it opens no port.
        config = Config({"KernelManager": {"transport": "ipc", "ip": f"{folder}/kernel"}})
        NotebookClient(notebook, config=config, record_timing=False).execute(cwd=folder)
    notebook.metadata.language_info = {"name": "python"}
    for output in (output for cell in notebook.cells for output in cell.get("outputs", ())):
        if "text/html" in output.get("data", ()):
            output.data.pop("text/plain", None)  # A second copy of the same table.
    return notebook


if __name__ == "__main__":
    for name in sys.argv[1:]:
        nbformat.write(execute(Path(name)), name)

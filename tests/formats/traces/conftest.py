import json

import pytest

from agentsched.formats.traces import read_trace


@pytest.fixture
def read(tmp_path):
    """Read a text, or objects as JSON lines, from a file whose name tells nothing."""

    def read(*content, **options):
        path = tmp_path / "données 1"
        path.write_text("\n".join(c if isinstance(c, str) else json.dumps(c) for c in content))
        return read_trace(path, **options)

    return read

import json

import pytest


@pytest.fixture
def saved(tmp_path):
    """Write bytes, or a JSON value, to a file and return its path."""

    def save(content, name="run.json"):
        path = tmp_path / "files" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content, indent=1).encode())
        return path

    return save

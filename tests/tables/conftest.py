import pytest


@pytest.fixture
def save_file(tmp_path, monkeypatch):
    """Return a function that writes a file in the working directory, so that messages have a short path."""
    monkeypatch.chdir(tmp_path)

    def write_file(content, name="t.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write_file

import pytest

from kuji.cli import main


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty directory, and returns its exit status, output and error lines."""
    monkeypatch.chdir(tmp_path)

    def run_and_capture(command_line):
        status = main(command_line.split())
        output, errors = capsys.readouterr()
        return status, output, [line for line in errors.splitlines() if not line.startswith("Compiling")]

    return run_and_capture

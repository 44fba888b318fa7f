import sys
from dataclasses import dataclass

import pytest

from trainmon.cli.main import main


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def trainmon(monkeypatch, capsys):
    """Runs the command in this process, through its real entry point."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["trainmon", *arguments])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
        with pytest.raises(SystemExit) as ended:
            sys.exit(main() or 0)  # as the installed script does
        return Result(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def refusal(trainmon):
    """Runs a command that must fail, and returns its one line."""

    def run(*arguments):
        result = trainmon(*arguments)
        assert result.code == 1, result
        (line,) = result.err.splitlines()
        return line.removeprefix("trainmon: ")

    return run

import io
import sys

import pytest

from polyport.cli import main


@pytest.fixture
def polyport(monkeypatch, capsys):
    """Returns stdout, or for a failure the message that the process would end with."""

    def run(*arguments, stdin="", fails=False, quietly=True):
        monkeypatch.setattr(sys, "argv", ["polyport", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        printed = capsys.readouterr().out
        assert bool(ending.value.code) == fails, ending.value.code
        assert not (fails and quietly and printed)
        return ending.value.code if fails else printed

    return run

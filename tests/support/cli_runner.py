"""Runs the CLI in the test process, which avoids the startup cost of a subprocess."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import pytest

from trimtab_cli.main import main


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


def run_cli_in_process(*arguments):
    with (
        patch.object(sys, "argv", ["trimtab", *map(str, arguments)]),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    return CommandResult(exit_info.value.code or 0, stdout.getvalue(), stderr.getvalue())

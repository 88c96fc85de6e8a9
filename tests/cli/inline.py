"""The command inside the tests' own process, which spares the start of another."""

import io
import logging
import os
import signal
import sys
import tempfile
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from unittest import mock

import pytest

from bonsai_mlx.cli.main import main


def call(*arguments, input="", variables=None, cwd="."):
    """As `helpers.run`. What would be a traceback there is raised here."""
    logger, out, err = logging.getLogger("bonsai_mlx"), io.StringIO(), io.StringIO()
    with ExitStack() as stack:
        stdin = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", newline=""))
        stdin.write(input)
        stdin.seek(0)
        stack.callback(logger.setLevel, logger.level)
        for change in (
            mock.patch.dict(os.environ, variables or {}),
            mock.patch.multiple(logger, handlers=[], propagate=logger.propagate),
            mock.patch.object(signal, "signal"),
            mock.patch.object(sys, "stdin", stdin),
            redirect_stdout(out),
            redirect_stderr(err),
            chdir(cwd),
        ):
            stack.enter_context(change)
        with pytest.raises(SystemExit) as left:
            main([str(argument) for argument in arguments])
    return CompletedProcess(arguments, left.value.code, out.getvalue(), err.getvalue())

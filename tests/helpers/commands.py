"""Runs the command line in this process."""

import json
import os
from pathlib import Path

from click.testing import CliRunner

from casckpt._cli import main
from tests.helpers.versions import version_of

SEPARATE_STDERR = {"mix_stderr": False} if version_of("click") < (8, 2) else {}


def invoke(*args, code=0):
    result = CliRunner(**SEPARATE_STDERR).invoke(main, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def report(*args, code=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(invoke(*args, "--json", code=code).stdout, parse_constant=refuse)


def failure(*args, code):
    return invoke(*args, code=code).stderr


def contents_of(folder):
    """Every file's bytes and executable bit, and every folder, with links followed."""
    found = {}
    for parent, _, names in os.walk(folder, followlinks=True):
        found[os.path.relpath(parent, folder)] = None
        for path in (Path(parent, name) for name in names):
            found[os.path.relpath(path, folder)] = path.read_bytes(), bool(path.stat().st_mode & 0o100)
    return found

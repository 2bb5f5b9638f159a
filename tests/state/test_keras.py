"""Keras 3. A process has one backend, so the tests themselves are in `keras_jobs.py`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_backend(tmp_path, backend):
    environment = os.environ | {"KERAS_BACKEND": backend, "KERAS_HOME": str(tmp_path)}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # Compiling is most of the time.
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'tests'}", "tests/state/keras_jobs.py"]
    subprocess.run(command, check=True, env=environment, cwd=Path(__file__).parents[2])

"""casckpt as users get it: built from a clean copy, installed elsewhere, and run outside the checkout.

`make environments` does the same with a compiler: it builds the wheel from the sdist, checks its kernels, and runs the
README's example on it.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]
SCRIPT = """
import sys, numpy, casckpt
from casckpt import _codec
weights = numpy.random.default_rng(0).normal(size=100_000).astype("float32")
with casckpt.Run("ckpt") as run:
    run.save(1, {"weights": weights})
    run.save(2, {"weights": weights * 1.0001})
state = {"weights": None}
with casckpt.Run("ckpt") as run:
    assert run.resume(state) == 2 and numpy.array_equal(state["weights"], weights * 1.0001)
assert casckpt.__file__.startswith(sys.argv[1])
assert not {"torch", "jax", "boto3", "huggingface_hub"} & set(sys.modules)
assert not _codec.NATIVE
"""


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "casckpt", copy / "casckpt", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def test_installed_from_a_git_url_without_a_compiler_it_runs_the_readmes_example(source, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        subprocess.run([*git, *command], check=True)
    site = tmp_path / "site"
    install = [*PIP, "install", "--no-deps", "--no-cache-dir", "--no-compile", "--target", site]
    subprocess.run([*install, f"git+{source.as_uri()}"], check=True, env=os.environ | {"CC": "false"})
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    subprocess.run([sys.executable, "-c", SCRIPT, site], check=True, **options)
    subprocess.run([sys.executable, ROOT / ".ci" / "readme_example.py"], check=True, **options)
    listing = subprocess.check_output([sys.executable, site / "bin" / "casckpt", "ls", "ckpt", "--json"], **options)
    assert '"main"' in listing


@pytest.mark.slow
def test_installing_beside_transformers_4_changes_nothing_that_was_there(source, tmp_path):
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", python]
    subprocess.run([*uv, "transformers==4.57.*"], check=True)
    before = subprocess.check_output([*pip, "freeze"], text=True).splitlines()
    subprocess.run([*pip, "install", "--quiet", "--no-compile", source], check=True, env=os.environ | {"CC": "false"})
    assert set(before) < set(subprocess.check_output([*pip, "freeze"], text=True).splitlines())
    subprocess.run([python, "-I", "-c", "import transformers; from casckpt import Run"], check=True)

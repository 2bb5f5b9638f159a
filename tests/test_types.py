"""The type checker has to see the mistakes that `Any` would hide."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# A file of casckpt/_state, a correct piece of it, the mistake, and what mypy has to say.
MISTAKES = [
    ("hyperparameters.py", "in value.pieces]", "in value.peices]", 'has no attribute "peices"'),
    ("restore/differences.py", "saved = bare(saved)", "saved = bare(saved).vaule", 'has no attribute "vaule"'),
    ("frameworks/torch/tensors.py", "torch.empty(", "torch.emtpy(", 'Module has no attribute "emtpy"'),
    ("frameworks/torch/devices.py", "local.is_inference()", "local.is_infrence()", 'no attribute "is_infrence"'),
    (
        "frameworks/numpy/arrays.py",
        "def identity(array: Array)",
        "def identity(array: Array, name: str)",
        'Argument 1 to "Adapter" has incompatible type Module',
    ),
]


@pytest.mark.slow
def test_mypy_reports_planted_mistakes(tmp_path):
    shutil.copytree(ROOT / "casckpt", tmp_path / "casckpt", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    # After `make lint`, this saves reading torch and JAX again.
    if (ROOT / ".mypy_cache").exists():
        shutil.copytree(ROOT / ".mypy_cache", tmp_path / ".mypy_cache")
    for name, right, wrong, _ in MISTAKES:
        file = tmp_path / "casckpt/_state" / name
        assert right in file.read_text()
        file.write_text(file.read_text().replace(right, wrong))
    report = subprocess.run([sys.executable, "-m", "mypy"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert [said for *_, said in MISTAKES if said not in report] == [], report

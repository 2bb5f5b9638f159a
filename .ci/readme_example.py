"""Runs the README's example outside the checkout on an installed casckpt, and again with the local store gone."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import casckpt

checkout = Path(__file__).resolve().parents[1]
assert Path(casckpt.__file__).resolve().parents[1] != checkout, "casckpt was imported from the checkout"
example = re.search(r"```python\n(.*?)```", (checkout / "README.md").read_text("utf-8"), re.DOTALL)[1]

with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    os.environ["XDG_STATE_HOME"] = folder
    trained, resumed = {}, {}
    exec(example, trained)
    shutil.rmtree("ckpt")
    exec(example, resumed)
    assert resumed["model"].weight.equal(trained["model"].weight)
    assert casckpt.Store("backup").info().step == 1000
print("the README's example ran on", casckpt.__file__)

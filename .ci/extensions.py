"""Imports each C extension. They are optional, so one that failed to compile would otherwise go unnoticed."""

import importlib
import re
from pathlib import Path

project = (Path(__file__).parents[1] / "pyproject.toml").read_text()
names = re.findall(r'ext-modules]]\nname = "(.+)"', project)
assert names
for name in names:
    print(importlib.import_module(name).__file__)

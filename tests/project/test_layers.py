"""Each layer imports only those below it, and frameworks and cloud clients stay where they belong."""

import ast
import functools
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "casckpt"
LAYERS = [
    {"_base"},
    {"_backends"},
    {"_codec"},
    {"_format"},
    {"_state", "_files"},
    {"_store"},
    {"_distributed"},
    {"_run"},
    {"_watch"},
    {"_cli", "integrations"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
CONFINED = {
    **dict.fromkeys(["torch", "jax", "flax", "keras", "accelerate"], frozenset({"_state", "integrations"})),
    **dict.fromkeys(["transformers", "lightning", "peft", "vllm"], frozenset({"integrations"})),
    **dict.fromkeys(["boto3", "botocore", "google", "huggingface_hub", "hf_xet", "fsspec"], frozenset({"_backends"})),
    "click": frozenset({"_cli"}),
    **dict.fromkeys(["pickle", "dill", "cloudpickle", "marshal"], frozenset()),
}


@functools.cache
def imports():
    found = []
    for path in PACKAGE.glob("*/**/*.py"):
        layer = path.relative_to(PACKAGE).parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found += [(path, layer, alias.name.split(".")) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                found += [(path, layer, [*node.module.split("."), alias.name]) for alias in node.names]
    return found


def test_every_package_has_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == LEVEL.keys()


def test_imports_point_down():
    def is_allowed(layer, target):
        # A public name, such as `casckpt.Run`, may come from any layer below the top.
        return target == layer or LEVEL.get(target, LEVEL["_run"]) < LEVEL[layer]

    own = [(path, layer, [*parts, ""][1]) for path, layer, parts in imports() if parts[0] == "casckpt"]
    assert len(own) > 100
    assert [(path.name, target) for path, layer, target in own if not is_allowed(layer, target)] == []


def test_libraries_stay_in_their_layers():
    strays = [(path.name, parts[0]) for path, layer, parts in imports() if layer not in CONFINED.get(parts[0], {layer})]
    assert strays == []


def test_importing_loads_no_framework_and_no_cloud_client():
    script = "import sys; from casckpt import *; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "casckpt._run.run" in loaded
    assert not {"torch", "jax", "boto3", "botocore", "huggingface_hub", "google.cloud", "fsspec"} & set(loaded)

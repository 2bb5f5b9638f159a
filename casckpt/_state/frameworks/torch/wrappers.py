"""Keeps the names that DDP, `DataParallel` and `torch.compile` add out of a step, so that those may come and go."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from casckpt._format.contents import Tree, entries_of
from casckpt._state.collections import saved_metadata

_WRAPPER_NAMES = ("module", "_orig_mod")


def unwrapper(root: torch.nn.Module) -> Callable[[str], str]:
    """Returns a function that drops the wrappers' names from a key. It is `_unchanged` if there are none."""
    compiled = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    wrappers = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel, compiled)
    paths = {
        tuple(name.split(".")) if name else ()
        for name, module in root.named_modules(remove_duplicate=False)
        if isinstance(module, wrappers)
    }

    def unwrap(key: str) -> str:
        names = tuple(key.split("."))
        return ".".join(n for at, n in enumerate(names) if n not in _WRAPPER_NAMES or names[:at] not in paths)

    return unwrap if paths else _unchanged


def _unchanged(key: str) -> str:
    return key


def without_wrapper_names(key: object) -> str:
    """Drops from a key every name that a wrapper could have added, for when the module is not at hand."""
    return ".".join(name for name in str(key).split(".") if name not in _WRAPPER_NAMES)


def unwrapped_state(module: torch.nn.Module) -> Any:
    """Returns the state dict that the module would have without its wrappers."""
    state, unwrap = module.state_dict(), unwrapper(module)
    if unwrap is _unchanged:
        return state
    renamed: Any = OrderedDict((unwrap(key), value) for key, value in state.items())
    renamed._metadata = {unwrap(key): value for key, value in getattr(state, "_metadata", {}).items()}
    return renamed


def named_parameters(value: object) -> list[tuple[str, object]]:
    """Returns a module's parameters by their unwrapped names, and none for any other value."""
    if not isinstance(value, torch.nn.Module):
        return []
    unwrap = unwrapper(value)
    # A tied parameter gets the same one of its names, in whatever order they were declared.
    named = ((unwrap(name), parameter) for name, parameter in value.named_parameters(remove_duplicate=False))
    return sorted(named, key=lambda pair: pair[0])


def match(module: torch.nn.Module, keys: Iterable[str], saved: Tree) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the saved name for each of the module's keys, and the saved `_metadata` under the module's names."""
    ours = unwrapper(module)
    theirs: Callable[[str], str] = _unchanged
    names = {key: ours(key) for key in keys}
    present = entries_of(saved).keys()
    # A `state_dict()` that the user took keeps its wrappers, and only the names can tell which they are.
    spare = {without_wrapper_names(name): name for name in present - names.values()}
    for key, name in names.items():
        if name not in present and without_wrapper_names(key) in spare:
            names[key] = spare.pop(without_wrapper_names(key))
            ours = theirs = without_wrapper_names
    # A wrapper and the module in it get the same name. The module comes later, and wins.
    versions = {theirs(name): version for name, version in (saved_metadata(saved) or {}).items()}
    submodules = (name for name, _ in module.named_modules(remove_duplicate=False))
    return names, {name: dict(versions[ours(name)]) for name in submodules if ours(name) in versions}

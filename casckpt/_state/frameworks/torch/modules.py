"""torch's modules."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from casckpt._format.contents import Path, Tensor, Tree, bare
from casckpt._state.adapter import Later, Live, Mode, Planning
from casckpt._state.containers import saved_metadata
from casckpt._state.frameworks.torch import devices, tensors
from casckpt._state.frameworks.torch.dtensors import is_distributed

Rename = Callable[[str], str]

_WRAPPER_NAMES = ("module", "_orig_mod")


def live(module: torch.nn.Module) -> Live:
    def plan(planner: Planning, saved: Tree, path: Path) -> Later:
        return plan_module(planner, module, saved, path)

    return Live("module", lambda: _unwrapped_state(module), module.load_state_dict, plan=plan)


def _unwrapper(root: torch.nn.Module) -> Rename:
    """What drops from a key the names that DDP and torch.compile add."""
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

    return unwrap if paths else _as_it_is


def _as_it_is(key: str) -> str:
    return key


def _without_wrapper_names(key: Any) -> str:
    return ".".join(name for name in str(key).split(".") if name not in _WRAPPER_NAMES)


def _unwrapped_state(module: torch.nn.Module) -> Any:
    state, unwrap = module.state_dict(), _unwrapper(module)
    if unwrap is _as_it_is:
        return state
    renamed: Any = OrderedDict((unwrap(key), value) for key, value in state.items())
    renamed._metadata = {unwrap(key): value for key, value in getattr(state, "_metadata", {}).items()}
    return renamed


def _saved_names(own: Iterable[str], saved: Iterable[Any], unwrap: Rename) -> dict[str, Any]:
    """For each of a module's keys, the key to look for among the saved ones."""
    names = {key: unwrap(key) for key in own}
    present = set(saved)
    # A `state_dict()` that the user took keeps its wrappers, and only the names can tell which they are.
    spare = {_without_wrapper_names(key): key for key in present.difference(names.values())}
    for key, name in names.items():
        if name not in present:
            names[key] = spare.pop(_without_wrapper_names(key), name)
    return names


def plan_module(planner: Planning, module: torch.nn.Module, saved: Tree, path: Path) -> Later:
    try:
        own = module.state_dict()
    except Exception as error:
        return planner.differ(path, f"cannot be restored: its state_dict() raised {error!r}")
    entries, unwrap = bare(saved), _unwrapper(module)
    whole = planner.wants_all(path)
    names = _saved_names(own, entries, unwrap)
    submodules = dict(module.named_modules(remove_duplicate=False))
    known = set(names.values())
    for name in entries:
        if name not in known:
            planner.differ((*path, name), "is in the checkpoint, but not in the module")
    parts = {}
    for key, name in names.items():
        place, target = (*path, name), own[key]
        if name not in entries:
            planner.lacks(place)
        elif not planner.is_array(target):
            parts[key] = planner.plan(target, entries[name], place, Mode.LOOSE)
        elif _resizes(submodules.get(key.rpartition(".")[0]), key, target):
            parts[key] = planner.build(entries[name])
        elif planner.check_array(target, entries[name], place, written=True):
            parts[key] = _plan_weight(planner, target, entries[name])
    if all(name == unwrap(key) for key, name in names.items()):
        metadata = _metadata(module, saved, unwrap, _as_it_is)
    else:
        metadata = _metadata(module, saved, _without_wrapper_names, _without_wrapper_names)

    def load() -> torch.nn.Module:
        state: Any = OrderedDict((key, make()) for key, make in parts.items())
        state._metadata = metadata
        if whole:
            module.load_state_dict(state)
        else:
            module.load_state_dict(state, strict=False)
        return module

    return load


def _resizes(owner: torch.nn.Module | None, key: str, target: Any) -> bool:
    """Whether the module can be expected to load this entry in whatever shape it was saved."""
    if key.endswith("_extra_state") or type(owner).__module__.startswith("torch.ao.q"):
        return True
    if owner is None or torch.nn.parameter.is_lazy(target) or 0 not in target.shape:
        return False
    overrides = type(owner)._load_from_state_dict is not torch.nn.Module._load_from_state_dict
    return overrides or bool(owner._load_state_dict_pre_hooks)


def _plan_weight(planner: Planning, target: Any, saved: Tensor) -> Later:
    reader = planner.reader
    if torch.nn.parameter.is_lazy(target):
        return planner.build(saved)
    # Short of memory, each tensor goes straight to its place, and the module then loads its own values.
    take = tensors.want_local(target, saved, reader)
    distributed = is_distributed(target)
    return lambda: devices.write(target, take()) if reader.is_tight or distributed else take()


def _metadata(module: torch.nn.Module, saved: Tree, ours: Rename, theirs: Rename) -> dict[str, Any]:
    """The saved versions of the submodules, under this module's names for them."""
    # A wrapper and the module in it get the same name. The module comes later, and wins.
    versions = {theirs(name): version for name, version in (saved_metadata(saved) or {}).items()}
    names = (name for name, _ in module.named_modules(remove_duplicate=False))
    return {name: dict(versions[ours(name)]) for name in names if ours(name) in versions}

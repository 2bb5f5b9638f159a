"""torch's stateful objects: modules, optimizers, schedulers, generators and loaders."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from casckpt._format.contents import Path, Tensor, Tree, Typed
from casckpt._state import torch_adapter
from casckpt._state.adapter import SHARDED, Later, Live
from casckpt._state.containers import Mode, bare, saved_metadata

if TYPE_CHECKING:
    from casckpt._state.planner import Planner

Rename = Callable[[str], str]

_WRAPPER_NAMES = ("module", "_orig_mod")
_SHAPED_LIKE_PARAMETER = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer"),
    *("square_avg", "grad_avg", "acc_delta", "sum", "ax", "prev", "step_size"),
}


def live(value: Any) -> Live | None:
    if isinstance(value, torch.nn.Module):
        return Live("module", lambda: _unwrapped_state(value), value.load_state_dict)
    if isinstance(value, torch.optim.Optimizer):
        shapes = [tuple(parameter.shape) for parameter in _parameters(value)]
        meta = {"shapes": shapes, "options": sorted(map(str, value.defaults))}
        return Live("optimizer", value.state_dict, value.load_state_dict, meta)
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        return Live("scheduler", value.state_dict, value.load_state_dict)
    if isinstance(value, torch.Generator):
        return Live("torch.Generator", value.get_state, value.set_state, value.device.type)
    if isinstance(value, torch.utils.data.DataLoader) and hasattr(value, "load_state_dict"):
        return Live("loader", value.state_dict, functools.partial(_restore_loader, value))
    return None


def _restore_loader(loader: Any, state: Any) -> None:
    loader.load_state_dict(state)
    # This starts its iterator, which draws a seed. An unbroken run makes no such draw, so it has to
    # happen before the generators are restored, not in the training loop.
    loader.state_dict()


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


def plan_module(planner: "Planner", module: torch.nn.Module, saved: Tree, path: Path) -> Later:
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
        elif not planner.frameworks.of_array(target):
            parts[key] = planner.plan(target, entries[name], place, Mode.LOOSE)
        elif _resizes(submodules.get(key.rpartition(".")[0]), key, target):
            parts[key] = planner.builder.plan(entries[name])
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


def _plan_weight(planner: "Planner", target: Any, saved: Tensor) -> Later:
    reader = planner.reader
    if torch.nn.parameter.is_lazy(target):
        return planner.builder.plan(saved)
    # Short of memory, each tensor goes straight to its place, and the module then loads its own values.
    take = torch_adapter.want_local(target, saved, reader)
    distributed = torch_adapter.is_distributed(target)
    return lambda: torch_adapter.write(target, take()) if reader.is_tight or distributed else take()


def _metadata(module: torch.nn.Module, saved: Tree, ours: Rename, theirs: Rename) -> dict[str, Any]:
    """The saved versions of the submodules, under this module's names for them."""
    # A wrapper and the module in it get the same name. The module comes later, and wins.
    versions = {theirs(name): version for name, version in (saved_metadata(saved) or {}).items()}
    names = (name for name, _ in module.named_modules(remove_duplicate=False))
    return {name: dict(versions[ours(name)]) for name in names if ours(name) in versions}


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def plan_optimizer(planner: "Planner", optimizer: Any, saved: Tree, path: Path) -> Later | None:
    """None if the saved state is not laid out as torch's own optimizers do it."""
    entries = bare(saved)
    groups, states = bare(entries.get("param_groups")), bare(entries.get("state"))
    if type(groups) is not list or type(states) is not dict:
        return None
    numbers = [bare(group)["params"] for group in groups]
    sizes, own_sizes = list(map(len, numbers)), [len(group["params"]) for group in optimizer.param_groups]
    if sizes != own_sizes:
        return planner.differ(path, f"has groups of {own_sizes} parameters, but {sizes} in the checkpoint")
    parameters = dict(zip((number for group in numbers for number in group), _parameters(optimizer), strict=True))
    if type(saved) is Typed and saved.kind == "optimizer":
        _check_same_optimizer(planner, optimizer, parameters, saved.meta, path)
    moments = {
        number: _plan_moments(planner, parameters.get(number), state, (*path, "state", number))
        for number, state in states.items()
    }
    options = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    rest = {key: value for key, value in entries.items() if key != "state"}
    make_rest = planner.plan({"param_groups": options}, rest, path, Mode.LOOSE)

    def load() -> Any:
        state = {number: make() for number, make in moments.items()}
        optimizer.load_state_dict({"state": state, **make_rest()})
        for number, parameter in parameters.items():
            if number in state and parameter in optimizer.state:
                optimizer.state[parameter] = _uncast(optimizer.state[parameter], state[number])
        return optimizer

    return load


def _check_same_optimizer(
    planner: "Planner", optimizer: Any, parameters: dict[Any, Any], meta: Tree, path: Path
) -> None:
    own, saved = set(map(str, optimizer.defaults)), set(meta["options"])
    # Options come with new versions of torch, but two kinds of optimizer each have some of their own.
    if own - saved and saved - own:
        options = ", ".join(sorted(saved - own))
        planner.differ(path, f"is {type(optimizer).__name__}, but another kind was saved (with {options})")
    for (number, parameter), shape in zip(parameters.items(), meta["shapes"], strict=True):
        if not torch.nn.parameter.is_lazy(parameter) and tuple(parameter.shape) != shape:
            problem = f"is for a parameter of shape {tuple(parameter.shape)}, but {shape} in the checkpoint"
            planner.differ((*path, "state", number), problem)


def _plan_moments(planner: "Planner", parameter: Any, state: Tree, path: Path) -> Later:
    if parameter is None or type(state) is not dict or torch.nn.parameter.is_lazy(parameter):
        return planner.builder.plan(state)
    shape, parts = tuple(parameter.shape), {}
    for key, value in state.items():
        if type(value) is not Tensor or value.kind != "torch" or key == "step":
            parts[key] = planner.builder.plan(value)
        elif value.shape == shape:
            parts[key] = torch_adapter.like(parameter, value, planner.reader)
        elif key in _SHAPED_LIKE_PARAMETER and value.shape and value.nbytes and len(value.shape) >= len(shape):
            planner.differ((*path, key), f"has shape {shape}, but {value.shape} in the checkpoint")
        elif value.meta.get(SHARDED) and torch_adapter.is_distributed(parameter):
            parts[key] = functools.partial(_replicated, parameter, planner.builder.plan(value))
        else:
            parts[key] = planner.builder.plan(value)
    return lambda: {key: make() for key, make in parts.items()}


def _replicated(parameter: Any, make: Later) -> Any:
    return type(parameter).from_local(make(), parameter.device_mesh)


def _uncast(loaded: Any, saved: Any) -> Any:
    """`load_state_dict` casts all state to the parameter's dtype, and garbles strings."""
    if torch.is_tensor(loaded) and torch.is_tensor(saved):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return loaded | {key: _uncast(loaded[key], value) for key, value in saved.items() if key in loaded}
    if type(loaded) is type(saved) and type(saved) in (list, tuple) and len(loaded) == len(saved):
        return type(saved)(map(_uncast, loaded, saved))
    return saved if isinstance(saved, str) else loaded

"""Saves torch's modules, and restores them through their own loaders."""

import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import torch

from casckpt._format.contents import CODE, Path, Tensor, Tree, Typed, bare, tensors_in
from casckpt._format.frame import typed
from casckpt._state.adapter import Later, Mode, RolledBack, Stateful, Unsupported
from casckpt._state.collections import SCALARS
from casckpt._state.frameworks import transformers
from casckpt._state.frameworks.registry import arrays_of
from casckpt._state.frameworks.torch import devices, tensors, wrappers
from casckpt._state.frameworks.torch.dtensors import is_distributed
from casckpt._state.memory import fits
from casckpt._state.restore.planner import Planner

# In the key under which bitsandbytes saves how a 4-bit weight was quantized. No loader reads it back.
_QUANT_STATE = ".quant_state.bitsandbytes__"
_SAME_BASE = "Build the module from the same pretrained weights as before"


def stateful(module: torch.nn.Module) -> Stateful:
    """Describes a module. Its state is stored without the names that DDP and `torch.compile` add."""

    def buffers() -> set[str]:
        # DDP lets these differ between ranks, as batch statistics do.
        unwrap = wrappers.unwrapper(module)
        return {unwrap(name) for name, _ in module.named_buffers(remove_duplicate=False)}

    has_models = not sys.modules.keys().isdisjoint(("transformers", "diffusers"))
    meta = transformers.records(module, wrappers.unwrapper(module)) if has_models else None
    get = functools.partial(wrappers.unwrapped_state, module)
    return Stateful("module", get, None, meta, functools.partial(plan_module, module), module, unsynchronized=buffers)


def plan_module(module: torch.nn.Module, planner: Planner, saved: Tree, path: Path) -> Later:
    """Plans loading a saved state dict into the module."""
    return _ModulePlan(planner, module, saved, path).load


class _ModulePlan:
    """Plans the state dict that one module will load. A "key" is the module's, and a "name" the checkpoint's."""

    def __init__(self, planner: Planner, module: torch.nn.Module, saved: Tree, path: Path) -> None:
        self._planner, self._module, self._path = planner, module, path
        self._submodules = dict(module.named_modules(remove_duplicate=False))
        self._parts: dict[str, Later] = {}
        self._doubted: list[str] = []
        """The keys that only the module's own loader can judge."""
        own = module.state_dict()
        self._own_keys = set(own)
        self._computed = self._computed_keys(own)
        self._nbytes = sum(tensor.nbytes for tensor in tensors_in(saved))
        entries = typed(bare(saved), dict)
        names, self._metadata = wrappers.match(module, own, saved)
        known = set(names.values())
        for name in entries:
            if name not in known:
                key = self._key_for(name)
                if self._misfit(key, name, "is in the checkpoint, but not in the module"):
                    self._parts[key] = planner.build(entries[name])
        for key, name in names.items():
            if entries.get(name) == Typed(CODE, None):  # An adapter's file leaves the base model as it is.
                continue
            if name in entries:
                self._parts[key] = self._entry(key, name, own[key], entries[name])
            elif planner.wants_all((*path, name)):
                self._misfit(key, name, "is not in the checkpoint")

    @functools.cached_property
    def _prefixes(self) -> dict[str, str]:
        unwrap = wrappers.unwrapper(self._module)
        return {unwrap(name): name for name in self._submodules}

    def _computed_keys(self, own: Mapping[str, object]) -> set[str]:
        """Returns the keys of tensors that the module makes for each `state_dict`, and cannot load."""
        registered = _registered(self._module)
        unloaded = {
            key: value
            for key, value in own.items()
            if key not in registered
            and not key.endswith("_extra_state")
            and _has_values(value)
            and self._is_loaded_plainly(key)
        }
        again = self._module.state_dict() if unloaded else {}
        return {key for key, value in unloaded.items() if again[key].data_ptr() != value.data_ptr()}

    def _is_loaded_plainly(self, key: str) -> bool:
        return _QUANT_STATE in key or all(origin.startswith("torch.nn.modules.") for origin in self._loaders(key))

    def _may_adapt(self, key: str) -> bool:
        """Whether the module's loader may cope with an entry that does not fit."""
        return _QUANT_STATE not in key and (key.endswith("_extra_state") or self._has_own_loader(key))

    def _computed_entry(self, key: str, place: Path, target: object, saved: Tree) -> Later:
        """Plans a check that an entry which cannot be loaded is the checkpoint's already."""
        make = self._planner.build(saved)

        def check() -> None:
            if _differing({key: target}, {key: make()}):
                self._planner.differ(place, f"differs from the checkpoint's, and cannot be loaded. {_SAME_BASE}")

        self._planner.checks.append(check)
        return make

    def _key_for(self, name: object) -> str:
        """Returns a saved name that the module lacks, with the wrappers that it would have here."""
        owner, _, last = str(name).rpartition(".")
        return ".".join(filter(None, (self._prefixes.get(owner, owner), last)))

    def _has_own_loader(self, key: str) -> bool:
        """Whether code other than torch's gets to see this entry, and may resize or create what it is for."""
        return any(not origin.startswith("torch.") or origin.startswith("torch.ao.") for origin in self._loaders(key))

    def _loaders(self, key: str) -> list[str]:
        """Returns the Python modules of all the code that gets to see this entry as it is loaded."""
        names = key.split(".")
        prefixes = (".".join(names[:depth]) for depth in range(len(names)))
        loaders: list[object] = [self._module.load_state_dict]
        for module in (self._submodules[prefix] for prefix in prefixes if prefix in self._submodules):
            loaders += [module._load_from_state_dict, *module._load_state_dict_pre_hooks.values()]
            loaders += module._load_state_dict_post_hooks.values()
        return [str(getattr(loader, "__module__", "")) for loader in loaders]

    def _misfit(self, key: str, name: object, problem: str) -> bool:
        """Notes an entry that does not fit, and returns whether the loader is to be tried all the same."""
        if not self._may_adapt(key):
            self._planner.differ((*self._path, name), problem)
            return False
        self._planner.doubt((*self._path, name), problem)
        self._doubted.append(key)
        return True

    def _entry(self, key: str, name: object, target: object, saved: Tree) -> Later:
        """Plans one value of the state dict. `target` is the module's own."""
        planner, place = self._planner, (*self._path, name)
        if key in self._computed:
            return self._computed_entry(key, place, target, saved)
        if key.endswith("_extra_state"):
            return planner.plan_for_loader(target, saved, place)
        if not isinstance(target, torch.Tensor) or not arrays_of(target):
            # The tensors inside a subclass are written in place, like any other weight.
            return planner.plan(target, saved, place, Mode.IN_PLACE if torch.is_tensor(target) else Mode.LOOSE)
        if torch.nn.parameter.is_lazy(target):
            planner.fit(target, saved, place, is_written=False)
            return planner.build(saved)
        if isinstance(saved, Tensor) and (problem := _needs_remaking(target, saved)) and self._has_own_loader(key):
            self._misfit(key, name, problem)
            return planner.build(saved, target)
        if not (tensor := planner.fit(target, saved, place, is_written=True)):
            return planner.build(None)
        # Short of memory, each tensor goes straight to its place, and the module then loads its own values.
        return tensors.want_into(target, tensor, planner.reader, must_write=is_distributed(target))

    def load(self) -> None:
        """Loads the state. If a loader that was in doubt fails, the earlier values go back where they can."""
        may_roll_back = self._doubted and not self._planner.reader.is_tight and fits(self._nbytes)
        own = self._module.state_dict() if may_roll_back else {}
        before = {key: value.to("cpu", copy=True) for key, value in own.items() if _has_values(value)}
        try:
            self._load()
        except Exception as error:
            if not may_roll_back or _shapes(self._module.state_dict()) != _shapes(own):
                raise
            for key, value in self._module.state_dict().items():
                if key in before:
                    devices.write(value, before[key])
            if len(before) < len(own):
                raise
            raise RolledBack from error

    def _load(self) -> None:
        """Calls the module's loader, and then restores whatever that has ignored."""
        module = self._module
        state: Any = OrderedDict((key, make()) for key, make in self._parts.items())
        state._metadata = self._metadata
        given = dict(state)  # A loader may change the dict that it gets.
        # Some modules cannot load their own state dict strictly, so the keys that are reported are judged here.
        changes_keys = any(key not in self._own_keys or key not in given for key in self._doubted)
        if _takes_strict(module.load_state_dict) and not (changes_keys and self._planner.wants_all(self._path)):
            result = module.load_state_dict(state, strict=False)
        else:
            result = module.load_state_dict(state)
        ignored = getattr(result, "unexpected_keys", None)
        if ignored is None:
            registered = _registered(module)
            ignored = [
                key for key in given if key not in registered and key not in self._doubted and _has_values(given[key])
            ]
        if ignored:
            _write_ignored(module, {key: given[key] for key in ignored if key in given})
        if self._doubted:
            for key, value in module.state_dict().items():
                if key in given and getattr(value, "is_meta", False):
                    raise Unsupported(f"{key} is still on the meta device. Give it memory first, as with to_empty()")


def _registered(module: torch.nn.Module) -> set[str]:
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {name for name, _ in named}


def _needs_remaking(target: torch.Tensor, saved: Tensor) -> str | None:
    """Says why a loader would have to replace the tensor, as opposed to writing into it."""
    if target.is_meta:
        return "is on the meta device"
    shape = tuple(target.shape)
    if shape != saved.shape:
        return f"has shape {shape}, but {saved.shape} in the checkpoint"
    # Another dtype alone would be cast in silence, unless the tensor is only a placeholder.
    return "is empty" if 0 in shape else None


def _has_values(value: object) -> TypeGuard[torch.Tensor]:
    return type(value) is torch.Tensor and not value.is_meta and tensors.is_dense(value)


def _shapes(state: Mapping[str, object]) -> dict[str, object]:
    return {key: value.shape if _has_values(value) else None for key, value in state.items()}


def _takes_strict(loader: Callable[..., object]) -> bool:
    return any(
        each.name == "strict" or each.kind is each.VAR_KEYWORD for each in inspect.signature(loader).parameters.values()
    )


def _write_ignored(module: torch.nn.Module, ignored: Mapping[str, object]) -> None:
    """Restores the entries that a module saves but does not load, such as the scales of quantized weights.

    Most are views of its memory, and can be written. One that it computes has to come out as it was saved.
    """
    if not (unlike := _differing(module.state_dict(), ignored)):
        return
    for key, target in unlike.items():
        if _has_values(target) and _has_values(saved := ignored[key]) and target.shape == saved.shape:
            devices.write(target, saved)
    if unlike := _differing(module.state_dict(), ignored):
        raise Unsupported(
            f"the module saves {next(iter(unlike))} but cannot load it, and its own differs from the checkpoint's. "
            f"{_SAME_BASE}"
        )


def _differing(own: Mapping[str, object], saved: Mapping[str, object]) -> dict[str, object]:
    """Returns the module's own entries that are not bit for bit the saved ones."""

    def is_same(a: object, b: object) -> bool:
        if not (_has_values(a) and _has_values(b)):
            return type(a) not in SCALARS or bool(a == b)
        return a.shape == b.shape and torch.equal(
            *(each.cpu().contiguous().view(-1).view(torch.uint8) for each in (a, b))
        )

    return {key: own.get(key) for key, value in saved.items() if not is_same(own.get(key), value)}

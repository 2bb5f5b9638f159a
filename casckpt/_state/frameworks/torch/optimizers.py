"""Saves torch's optimizers, and restores each moment to its own parameter, with its dtype and layout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from casckpt._format.contents import Path, Tensor, Tree, Typed, bare, entries_of, items_of
from casckpt._format.merge import SHARDED
from casckpt._state import hyperparameters
from casckpt._state.adapter import SHARD, STRIDES, Later, Mode, Stateful
from casckpt._state.frameworks.registry import arrays_of
from casckpt._state.frameworks.torch import devices, options, tensors
from casckpt._state.frameworks.torch.dtensors import is_distributed, place_of
from casckpt._state.frameworks.torch.wrappers import without_wrapper_names
from casckpt._state.ranks import shard_problem
from casckpt._state.restore.planner import Planner

StoredGroup = dict[str, Tree]

# torch's own optimizers shape these like their parameters, and its fused kernels need the same strides too.
_ELEMENTWISE = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer"),
    *("square_avg", "grad_avg", "acc_delta", "sum", "ax", "prev", "step_size"),
}


def stateful(optimizer: Optimizer) -> Stateful:
    """Describes an optimizer. Its `meta` has what a resume needs to tell that it gets the same one."""

    def plan(planner: Planner, saved: Tree, path: Path) -> Later | None:
        return _plan_optimizer(planner, optimizer, saved, path) if planner.wants_all(path) else None

    parameters = _parameters(optimizer)
    meta: dict[str, Tree] = {
        "shapes": [None if is_lazy(each) else tuple(each.shape) for each in parameters],
        "options": list(sorted(map(str, optimizer.defaults))),
        hyperparameters.RECORD: options.record(optimizer),
    }
    if strides := {index: each.stride() for index, each in enumerate(parameters) if _is_strided(each)}:
        meta["strides"] = dict(strides)
    get, put = optimizer.state_dict, optimizer.load_state_dict
    return Stateful("optimizer", get, put, meta, plan, optimizer, parameters, unsynchronized=tuple)


def _is_strided(parameter: torch.Tensor) -> bool:
    return not is_lazy(parameter) and parameter.layout is torch.strided and not parameter.is_contiguous()


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _plan_optimizer(planner: Planner, optimizer: Optimizer, saved: Tree, path: Path) -> Later | None:
    """Plans an optimizer's restore. Returns None if the saved state is not laid out as torch's own are."""
    entries = entries_of(saved)
    listed, states = bare(entries.get("param_groups")), bare(entries.get("state"))
    if not isinstance(listed, list) or not isinstance(states, dict):
        return None
    groups = [group for group in map(bare, listed) if isinstance(group, dict)]
    numbered = [numbers for group in groups if isinstance(numbers := group.get("params"), list)]
    if len(numbered) != len(listed):
        return None
    meta = entries_of(saved.meta) if isinstance(saved, Typed) and saved.kind == "optimizer" else {}
    parameters = _parameters(optimizer)
    numbers = [number for group in numbered for number in group]
    sizes, own_sizes = list(map(len, numbered)), [len(group["params"]) for group in optimizer.param_groups]
    if sorted(sizes) != sorted(own_sizes):
        return planner.differ(path, f"has groups of {own_sizes} parameters, but {sizes} in the checkpoint")

    # For each of the template's parameters and groups, its position in the checkpoint.
    positions = _positions(planner, optimizer, groups, meta.get("names"), path)
    sources = _group_positions(positions, own_sizes, sizes)
    if sources is None:
        return planner.differ(path, f"has its parameters in other groups ({own_sizes}) than the checkpoint ({sizes})")
    if sources != sorted(sources) and any("initial_lr" in group for group in optimizer.param_groups):
        problem = "has its groups in another order than the checkpoint, but a scheduler's rates go by position"
        return planner.differ(path, f"{problem}. List the groups as they were saved")
    if meta:
        shapes = [items_of(meta["shapes"])[at] for at in positions]
        _check_same_optimizer(planner, optimizer, shapes, items_of(meta["options"]), path)

    # The loader gets the state as if it had been saved in the template's order.
    index_of = {numbers[at]: index for index, at in enumerate(positions)}
    moments: dict[Tree, Later] = {}
    for number, state in states.items():
        if (index := index_of.get(number)) is None:
            moments[number] = planner.build(state)
        else:
            strides = entries_of(meta.get("strides")).get(positions[index])
            planning = _MomentsPlanner(planner, optimizer, parameters[index], strides, shapes_checked=bool(meta))
            moments[numbers[index]] = planning.plan(state, (*path, "state", number))
    make_groups = _plan_groups(planner, optimizer, [groups[at] for at in sources], numbers, path)
    edits = options.OptimizerEdits(optimizer)
    if refusal := edits.choose(planner.intent, groups, hyperparameters.record_in(saved), sources):
        planner.differ(path, refusal)
    rest = {key: value for key, value in entries.items() if key not in ("state", "param_groups")}
    own_rest = {key: value for key, value in optimizer.state_dict().items() if key in rest} if rest else {}
    make_rest = planner.plan(own_rest, rest, path, Mode.LOOSE)

    def load() -> None:
        state = {number: make() for number, make in moments.items()}
        optimizer.load_state_dict({"state": state, "param_groups": make_groups(), **make_rest()})
        edits.apply()
        for number, parameter in zip(numbers, parameters, strict=True):
            if number in state and parameter in optimizer.state:
                optimizer.state[parameter] = _uncast(optimizer.state[parameter], state[number])

    return load


def _positions(planner: Planner, optimizer: Optimizer, groups: list[StoredGroup], paths: Tree, path: Path) -> list[int]:
    """Finds each parameter among the saved: by its name in the optimizer, else its path in the state, else in order."""
    parameters = _parameters(optimizer)
    candidates: list[tuple[Sequence[Tree], Sequence[Tree]]] = [
        (_given_names(optimizer.param_groups), _given_names(groups)),
        ([planner.parameter_names.get(id(each)) for each in parameters], items_of(paths)),
    ]
    for own, saved in candidates:
        named = [name for name in saved if name is not None]
        if len(own) != len(parameters) or len(saved) != len(parameters) or not named or len(set(named)) < len(named):
            continue
        found: dict[Tree, int] = {name: at for at, name in enumerate(saved) if name is not None}
        matched = [found.pop(name, None) for name in own]
        if any(at is not None for at in matched):
            # Those that were renamed, or have no name, take the remaining places in order.
            spare = iter(sorted(set(range(len(saved))).difference(matched)))
            return [next(spare) if at is None else at for at in matched]
    return list(range(len(parameters)))


def _given_names(groups: Sequence[dict[str, Any]]) -> list[str | None]:
    return [without_wrapper_names(name) for group in groups for name in group.get("param_names", ())]


def _group_positions(positions: list[int], own_sizes: list[int], sizes: list[int]) -> list[int] | None:
    """Finds each group among the saved ones. Returns None unless each has the parameters of one of them."""

    def cut(items: Sequence[int], lengths: list[int]) -> list[frozenset[int]]:
        remaining = iter(items)
        return [frozenset(next(remaining) for _ in range(length)) for length in lengths]

    unused = dict(enumerate(cut(range(len(positions)), sizes)))
    sources = []
    for members in cut(positions, own_sizes):
        source = next((at for at, saved in unused.items() if saved == members), None)
        if source is None:
            return None
        del unused[source]
        sources.append(source)
    return sources


def _check_same_optimizer(
    planner: Planner, optimizer: Optimizer, shapes: list[Tree], names: Sequence[Tree], path: Path
) -> None:
    """Notes it if the saved optimizer was of another kind, or for parameters of other shapes."""
    own, saved = set(map(str, optimizer.defaults)), set(map(str, names))
    # Options come with new versions of torch, but two kinds of optimizer each have some of their own.
    if own - saved and saved - own:
        listed = ", ".join(sorted(saved - own))
        planner.differ(path, f"is {type(optimizer).__name__}, but another kind was saved (with {listed})")
    for index, (parameter, shape) in enumerate(zip(_parameters(optimizer), shapes, strict=True)):
        if shape is not None and not is_lazy(parameter) and tuple(parameter.shape) != shape:
            problem = f"is for a parameter of shape {tuple(parameter.shape)}, but {shape!r} in the checkpoint"
            # Its module's loader may be about to resize it.
            planner.differ((*path, "state", index), problem, unless_doubted=planner.parameter_names.get(id(parameter)))


def _plan_groups(
    planner: Planner, optimizer: Optimizer, groups: list[StoredGroup], numbers: list[Tree], path: Path
) -> Later:
    """Plans the saved groups, with their parameters numbered in the template's order."""
    remaining = iter(numbers)
    makers = []
    for index, (own, saved) in enumerate(zip(optimizer.param_groups, groups, strict=True)):
        members: StoredGroup = {"params": [next(remaining) for _ in own["params"]]}
        if "param_names" in saved and "param_names" in own:
            members["param_names"] = list(own["param_names"])
        template = {key: value for key, value in own.items() if key not in members}
        makers.append(planner.plan(template, saved | members, (*path, "param_groups", index), Mode.LOOSE))
    return lambda: [make() for make in makers]


class _MomentsPlanner:
    """Plans the state of one parameter, which had `strides` when it was saved unless it was contiguous."""

    def __init__(
        self, planner: Planner, optimizer: Optimizer, parameter: torch.Tensor, strides: Tree, shapes_checked: bool
    ) -> None:
        self._planner, self._parameter, self._strides = planner, parameter, strides
        own = optimizer.state.get(parameter)
        self._own = own if isinstance(own, dict) else {}
        self._checks_shapes = not shapes_checked and type(optimizer).__module__.startswith("torch.")

    def plan(self, state: Tree, path: Path) -> Later:
        """Plans the saved state, which is usually a dict of moments."""
        if not isinstance(state, dict) or is_lazy(self._parameter):
            return self._planner.build(state, self._parameter)
        parts = {key: self._value(key, value, (*path, key)) for key, value in state.items()}
        return lambda: {key: make() for key, make in parts.items()}

    def _value(self, key: object, saved: Tree, path: Path) -> Later:
        planner, parameter = self._planner, self._parameter
        if isinstance(saved, Tensor) and saved.kind == "torch":
            return planner.build(saved) if key == "step" else self._tensor(key, saved, path)
        if isinstance(saved, Typed) and saved.kind == SHARD and is_distributed(parameter):
            if problem := shard_problem(saved, place_of(parameter)):
                return planner.differ(path, problem)
            make = planner.build(saved, parameter)
            return lambda: devices.sharded_like(parameter, make()["local"])
        if self._own.get(key) is None or isinstance(self._own[key], torch.Tensor):
            return planner.build(saved, parameter)
        return planner.plan(self._own[key], saved, path, Mode.LOOSE)

    def _tensor(self, key: object, saved: Tensor, path: Path) -> Later:
        """Plans a moment. One that has its parameter's shape is placed and sharded like that."""
        planner, parameter, shape = self._planner, self._parameter, tuple(self._parameter.shape)
        if saved.shape != shape:
            if self._checks_shapes and key in _ELEMENTWISE and saved.nbytes and len(saved.shape) >= max(len(shape), 1):
                return planner.differ(path, f"has shape {shape}, but {saved.shape} in the checkpoint")
            if saved.meta.get(SHARDED) and is_distributed(parameter):
                make = planner.build(saved)
                return lambda: devices.replicated_like(parameter, make())
            return planner.build(saved, parameter)
        if parameter.is_meta or not arrays_of(parameter):
            return planner.build(saved, parameter)
        strides = saved.meta.get(STRIDES)
        follows_parameter = strides == self._strides or (strides is None and key in _ELEMENTWISE)
        if not follows_parameter and not is_distributed(parameter):
            return planner.build(saved, parameter)
        return tensors.laid_out_like(parameter, saved, planner.reader, self._own.get(key))


def _uncast(loaded: object, saved: object) -> Any:
    """Undoes what `load_state_dict` does to state: it casts all to the parameter's dtype, and garbles strings."""
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return loaded | {key: _uncast(loaded[key], value) for key, value in saved.items() if key in loaded}
    if (type(saved) is list or type(saved) is tuple) and isinstance(loaded, type(saved)) and len(loaded) == len(saved):
        return type(saved)(map(_uncast, loaded, saved))
    return saved if isinstance(saved, str) else loaded

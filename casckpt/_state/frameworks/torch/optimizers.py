"""torch's optimizers."""

from typing import Any

import torch

from casckpt._format.contents import Path, Tensor, Tree, Typed, bare
from casckpt._state.adapter import SHARDED, Later, Live, Mode, Planning
from casckpt._state.frameworks.torch import devices, tensors
from casckpt._state.frameworks.torch.dtensors import is_distributed

_SHAPED_LIKE_PARAMETER = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer"),
    *("square_avg", "grad_avg", "acc_delta", "sum", "ax", "prev", "step_size"),
}


def live(optimizer: torch.optim.Optimizer) -> Live:
    def plan(planner: Planning, saved: Tree, path: Path) -> Later | None:
        return plan_optimizer(planner, optimizer, saved, path)

    shapes = [tuple(parameter.shape) for parameter in _parameters(optimizer)]
    meta = {"shapes": shapes, "options": sorted(map(str, optimizer.defaults))}
    return Live("optimizer", optimizer.state_dict, optimizer.load_state_dict, meta, plan)


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def plan_optimizer(planner: Planning, optimizer: Any, saved: Tree, path: Path) -> Later | None:
    """None if the saved state is not laid out as torch's own optimizers do it."""
    if not planner.wants_all(path):
        return None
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
    planner: Planning, optimizer: Any, parameters: dict[Any, Any], meta: Tree, path: Path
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


def _plan_moments(planner: Planning, parameter: Any, state: Tree, path: Path) -> Later:
    if parameter is None or type(state) is not dict or torch.nn.parameter.is_lazy(parameter):
        return planner.build(state)
    shape, parts = tuple(parameter.shape), {}
    for key, value in state.items():
        if type(value) is not Tensor or value.kind != "torch" or key == "step":
            parts[key] = planner.build(value)
        elif value.shape == shape:
            parts[key] = tensors.like(parameter, value, planner.reader)
        elif key in _SHAPED_LIKE_PARAMETER and value.shape and value.nbytes and len(value.shape) >= len(shape):
            planner.differ((*path, key), f"has shape {shape}, but {value.shape} in the checkpoint")
        elif value.meta.get(SHARDED) and is_distributed(parameter):
            parts[key] = _replicated(parameter, planner.build(value))
        else:
            parts[key] = planner.build(value)
    return lambda: {key: make() for key, make in parts.items()}


def _replicated(parameter: Any, make: Later) -> Later:
    return lambda: devices.replicated_like(parameter, make())


def _uncast(loaded: Any, saved: Any) -> Any:
    """`load_state_dict` casts all state to the parameter's dtype, and garbles strings."""
    if torch.is_tensor(loaded) and torch.is_tensor(saved):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return loaded | {key: _uncast(loaded[key], value) for key, value in saved.items() if key in loaded}
    if type(loaded) is type(saved) and type(saved) in (list, tuple) and len(loaded) == len(saved):
        return type(saved)(map(_uncast, loaded, saved))
    return saved if isinstance(saved, str) else loaded

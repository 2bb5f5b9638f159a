"""The adapter for Accelerate: the accelerator, and the wrappers that its `prepare` returns."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakSet

from accelerate import Accelerator, DistributedType, data_loader
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper

from casckpt._base.errors import UsageError
from casckpt._format.contents import Path, Tree, bare, entries_of
from casckpt._state.adapter import Adapter, Later, Mode, Stateful, Unsupported
from casckpt._state.frameworks import accelerate_loaders
from casckpt._state.frameworks.registry import as_stateful, note_built
from casckpt._state.frameworks.torch.wrappers import named_parameters
from casckpt._state.restore.planner import Planner

_HOOKS = (
    "the hooks of its save_state would not be run. Remove them, and give what they save to "
    "accelerator.register_for_checkpointing; or put what `prepare` returned into the state in its place"
)
_BETWEEN_UPDATES = "Save only when accelerator.sync_gradients is true"
_HIDING_GRADIENTS = (DistributedType.FSDP, DistributedType.DEEPSPEED)

_with_accelerator: "WeakSet[object]" = WeakSet()
"""The optimizers whose accelerator is in a state too, and saves their gradients."""


def _stateful(value: Any) -> Stateful | None:
    if isinstance(value, Accelerator):
        get, plan = partial(_accelerator_state, value), partial(_plan_accelerator, value)
        return Stateful("object", get, None, plan=plan, unsaved=partial(_unsaved_in_accelerator, value))
    if isinstance(value, AcceleratedOptimizer):
        inner = _unwrapped(value.optimizer)
        return inner and dataclasses.replace(inner, unsaved=partial(_unsaved_in_optimizer, value))
    if isinstance(value, AcceleratedScheduler):
        return _unwrapped(value.scheduler)
    loader = _prepared_loader(value)
    return None if loader is None else accelerate_loaders.stateful(loader)


def _prepared_loader(value: Any) -> Any:
    if type(value) is getattr(data_loader, "MpDeviceLoaderWrapper", None):  # Only with torch_xla.
        return value.dataloader
    return value if isinstance(value, (data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher)) else None


def _unsaved_in_optimizer(optimizer: Any) -> str | None:
    if optimizer.gradient_state.sync_gradients or optimizer in _with_accelerator:
        return None
    return f"gradients are being accumulated. {_BETWEEN_UPDATES}, or put the accelerator first in the state"


def _unsaved_in_accelerator(accelerator: Any) -> str | None:
    if accelerator._save_model_state_pre_hook:
        return _HOOKS
    if not accelerator.sync_gradients and accelerator.distributed_type in _HIDING_GRADIENTS:
        return f"FSDP and DeepSpeed do not give out the gradients that they accumulate. {_BETWEEN_UPDATES}"
    return None


def _unwrapped(inner: Any) -> Stateful | None:
    """Describes a wrapper as the object inside it, so that a checkpoint resumes with or without Accelerate."""

    def plan(planner: Planner, saved: Tree, path: Path) -> Later:
        return planner.plan(inner, saved, path, Mode.IN_PLACE)

    stateful = as_stateful(inner)
    return stateful and dataclasses.replace(stateful, plan=plan)


def _parts(accelerator: Any) -> dict[str, Any]:
    """Returns what `save_state` writes, apart from the global generators."""
    if accelerator.distributed_type == DistributedType.MEGATRON_LM:
        raise Unsupported(
            "Megatron writes its own checkpoints. Call accelerator.save_state(folder), and pass that folder in files="
        )
    # Under DeepSpeed each model is an engine, which stands for its optimizer and for the scheduler that it steps.
    has_engines = accelerator.distributed_type == DistributedType.DEEPSPEED
    return {
        "models": accelerator._models,
        "optimizers": [] if has_engines else accelerator._optimizers,
        "schedulers": [each for each in accelerator._schedulers if not isinstance(each, DeepSpeedSchedulerWrapper)],
        "loaders": accelerator._dataloaders,
        "objects": accelerator._custom_objects,
        "scaler": accelerator.scaler,
        "step": accelerator.step,
    }


def _accelerator_state(accelerator: Any) -> dict[str, Any]:
    state = _parts(accelerator)
    _with_accelerator.update(accelerator._optimizers)
    if not accelerator.sync_gradients and accelerator.distributed_type not in _HIDING_GRADIENTS:
        state["gradients"] = {name: each.grad for name, each in _trained(accelerator).items() if each.grad is not None}
    return state


def _trained(accelerator: Any) -> dict[str, Any]:
    """Returns the parameters by their names in the models, or else by their positions in the optimizers."""
    names = {id(parameter): name for name, parameter in _named_parameters(accelerator)}
    groups = (group for optimizer in accelerator._optimizers for group in optimizer.param_groups)
    parameters = (parameter for group in groups for parameter in group["params"])
    return {names.get(id(parameter), str(number)): parameter for number, parameter in enumerate(parameters)}


def _plan_accelerator(accelerator: Any, planner: Planner, saved: Tree, path: Path) -> Later:
    """Plans the parts in place, and then the gradients if the step was saved between two updates."""
    parts, entries = _parts(accelerator), entries_of(saved)
    for name, own in parts.items():
        items = bare(entries.get(name))
        if type(items) is list and items and not own:
            problem = f"is empty, but has {len(items)} in the checkpoint. Prepare or register them before resume"
            planner.differ((*path, name), problem)
    make = planner.plan(parts, {name: entries[name] for name in entries if name != "gradients"}, path, Mode.IN_PLACE)
    was_accumulating = "gradients" in entries
    stored = entries_of(entries.get("gradients"))
    trained = _trained(accelerator) if was_accumulating else {}
    for name in stored.keys() - trained.keys():
        planner.differ((*path, "gradients", name), "is in the checkpoint, but no optimizer trains that parameter")
    gradients = {name: planner.build(stored[name], trained[name]) for name in stored.keys() & trained.keys()}

    def restore() -> None:
        accelerator.step = make()["step"]  # The other parts are objects, which that restores in place.
        if was_accumulating or not accelerator.sync_gradients:
            for name, parameter in _trained(accelerator).items():
                parameter.grad = gradients[name]() if name in gradients else None
            accelerator.sync_gradients = not was_accumulating

    return restore


def _note_built(value: Any, is_rollback: bool) -> None:
    """Notes optimizers' settings, and has loaders count their batches, as casckpt next sees them only once they run."""
    if isinstance(value, Accelerator):
        if value._save_model_state_pre_hook:
            raise UsageError(f"this accelerator could not be saved: {_HOOKS}")
        _with_accelerator.update(value._optimizers)
        parts = [*value._models, *value._optimizers, *value._schedulers, *value._dataloaders]
    elif isinstance(value, AcceleratedOptimizer):
        parts = [value.optimizer]
    elif isinstance(value, AcceleratedScheduler):
        parts = [value.scheduler]
    else:
        if (loader := _prepared_loader(value)) is not None:
            accelerate_loaders.count_batches(loader)
        return
    for part in parts:
        note_built(part, is_rollback)


def _named_parameters(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Accelerator):
        for number, model in enumerate(value._models):
            yield from ((f"models.{number}.{name}", parameter) for name, parameter in named_parameters(model))


ADAPTER = Adapter(stateful=_stateful, named_parameters=_named_parameters, note_built=_note_built)

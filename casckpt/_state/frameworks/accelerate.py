"""Accelerate: the accelerator, and the wrappers that its `prepare` returns."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

from accelerate import Accelerator, DistributedType, data_loader
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper

from casckpt._base.errors import UsageError
from casckpt._format.contents import Path, Tree, bare, entries_of
from casckpt._state.adapter import Adapter, Later, Live, Mode, Planning, Unsupported
from casckpt._state.containers import as_live
from casckpt._state.frameworks import accelerate_loaders
from casckpt._state.frameworks.registry import Frameworks
from casckpt._state.frameworks.torch.modules import named_parameters
from casckpt._state.frameworks.unsaved import require_whole

_HOOKS = (
    "the hooks of its save_state would not be run. Remove them, and give what they save to "
    "accelerator.register_for_checkpointing; or put what `prepare` returned into the state in its place"
)
_BETWEEN_UPDATES = "Save only when accelerator.sync_gradients is true"

_with_accelerator: "WeakSet[object]" = WeakSet()
"""The optimizers whose accelerator is in a state too, and saves their gradients."""


def _live(value: Any) -> Live | None:
    if isinstance(value, Accelerator):
        get, put = functools.partial(_accelerator_state, value), functools.partial(_set_accumulation, value)
        return Live("object", get, put, plan=functools.partial(_plan_accelerator, value))
    if isinstance(value, AcceleratedOptimizer):
        live = _unwrapped(value, value.optimizer)
        return live and dataclasses.replace(live, get=functools.partial(_optimizer_state, value, live.get))
    if isinstance(value, AcceleratedScheduler):
        return _unwrapped(value, value.scheduler)
    loader = _prepared_loader(value)
    return None if loader is None else accelerate_loaders.live(loader)


def _prepared_loader(value: Any) -> Any:
    if type(value) is getattr(data_loader, "MpDeviceLoaderWrapper", None):  # Only with torch_xla.
        return value.dataloader
    return value if isinstance(value, (data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher)) else None


def _optimizer_state(optimizer: Any, get: Callable[[], object]) -> object:
    loses_gradients = not optimizer.gradient_state.sync_gradients and optimizer not in _with_accelerator
    problem = f"gradients are being accumulated. {_BETWEEN_UPDATES}, or put the accelerator first in the state"
    require_whole(optimizer, problem if loses_gradients else None)
    return get()


def _unwrapped(wrapper: Any, inner: Any) -> Live | None:
    """Stored as the object inside, so that a checkpoint resumes with or without Accelerate."""

    def plan(planner: Planning, saved: Tree, path: Path) -> Later:
        restore_inner = planner.plan(inner, saved, path, Mode.IN_PLACE)

        def restore() -> Any:
            restore_inner()
            return wrapper

        return restore

    live = as_live(inner, Frameworks())
    return live and dataclasses.replace(live, plan=plan)


def _parts(accelerator: Any) -> dict[str, Any]:
    """What `save_state` writes, but for the global generators."""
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
    state, problem = _parts(accelerator), None
    _with_accelerator.update(accelerator._optimizers)
    if accelerator._save_model_state_pre_hook:
        problem = _HOOKS
    elif not accelerator.sync_gradients:
        if accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED):
            problem = f"FSDP and DeepSpeed do not give out the gradients that they accumulate. {_BETWEEN_UPDATES}"
        else:
            state["gradients"] = {
                name: each.grad for name, each in _trained(accelerator).items() if each.grad is not None
            }
    require_whole(accelerator, problem)
    return state


def _trained(accelerator: Any) -> dict[str, Any]:
    """The parameters by their names in the models, or else by their positions in the optimizers."""
    names = {id(parameter): name for name, parameter in _named_parameters(accelerator)}
    groups = (group for optimizer in accelerator._optimizers for group in optimizer.param_groups)
    parameters = (parameter for group in groups for parameter in group["params"])
    return {names.get(id(parameter), str(number)): parameter for number, parameter in enumerate(parameters)}


def _set_accumulation(accelerator: Any, state: dict[str, Any]) -> None:
    """The other parts are objects, which have been restored in place."""
    accelerator.step, gradients = state["step"], state.get("gradients")
    if gradients is not None or not accelerator.sync_gradients:
        for name, parameter in _trained(accelerator).items():
            parameter.grad = (gradients or {}).get(name)
        accelerator.sync_gradients = gradients is None


def _plan_accelerator(accelerator: Any, planner: Planning, saved: Tree, path: Path) -> Later:
    parts, entries = _parts(accelerator), entries_of(saved)
    for name, own in parts.items():
        items = bare(entries.get(name))
        if type(items) is list and items and not own:
            problem = f"is empty, but has {len(items)} in the checkpoint. Prepare or register them before resume"
            planner.differ((*path, name), problem)
    make = planner.plan(parts, {name: entries[name] for name in entries if name != "gradients"}, path, Mode.IN_PLACE)
    stored, trained = entries_of(entries.get("gradients")), _trained(accelerator) if "gradients" in entries else {}
    for name in stored.keys() - trained.keys():
        planner.differ((*path, "gradients", name), "is in the checkpoint, but no optimizer trains that parameter")
    gradients = {name: planner.build(stored[name], trained[name]) for name in stored.keys() & trained.keys()}

    def restore() -> None:
        state = make()
        if "gradients" in entries:
            state["gradients"] = {name: gradient() for name, gradient in gradients.items()}
        _set_accumulation(accelerator, state)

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
    for note_built in filter(None, (adapter.note_built for adapter in Frameworks().adapters)):
        for part in parts:
            note_built(part, is_rollback)


def _named_parameters(value: object) -> Iterator[tuple[str, object]]:
    for number, model in enumerate(value._models if isinstance(value, Accelerator) else ()):
        yield from ((f"models.{number}.{name}", parameter) for name, parameter in named_parameters(model))


ADAPTER = Adapter(live=_live, named_parameters=_named_parameters, note_built=_note_built)

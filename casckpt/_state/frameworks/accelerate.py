"""Accelerate: the accelerator, and the wrappers that its `prepare` returns."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, data_loader
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper

from casckpt._base.errors import warn
from casckpt._format.contents import Path, Tree, bare, entries_of
from casckpt._state.adapter import Adapter, Later, Live, Mode, Planning, Unsupported
from casckpt._state.containers import as_live
from casckpt._state.frameworks.registry import Frameworks
from casckpt._state.frameworks.torch.modules import named_parameters

_EPOCH = "_accelerate"
"""The key under which a loader's state holds what Accelerate keeps beside torchdata's."""


def _live(value: Any) -> Live | None:
    if isinstance(value, Accelerator):
        get, put = functools.partial(_accelerator_state, value), functools.partial(_set_step, value)
        return Live("object", get, put, plan=functools.partial(_plan_accelerator, value))
    if isinstance(value, AcceleratedOptimizer):
        return _unwrapped(value, value.optimizer)
    if isinstance(value, AcceleratedScheduler):
        return _unwrapped(value, value.scheduler)
    if type(value) is getattr(data_loader, "MpDeviceLoaderWrapper", None):  # Only with torch_xla.
        return _live(value.dataloader)
    if isinstance(value, (data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher)):
        return Live("loader", functools.partial(_loader_state, value), functools.partial(_restore_loader, value))
    return None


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
    if not accelerator.sync_gradients:
        warn("gradients that are being accumulated are not saved; save only when accelerator.sync_gradients is true")
    if accelerator._save_model_state_pre_hook:
        warn("the hooks of accelerator.save_state are not run; put whatever else they save in the state")
    return _parts(accelerator)


def _set_step(accelerator: Any, state: dict[str, Any]) -> None:
    """The other parts are objects, which have been restored in place."""
    accelerator.step = state["step"]


def _plan_accelerator(accelerator: Any, planner: Planning, saved: Tree, path: Path) -> Later:
    parts, entries = _parts(accelerator), entries_of(saved)
    for name, own in parts.items():
        stored = bare(entries.get(name))
        if type(stored) is list and stored and not own:
            problem = f"is empty, but has {len(stored)} in the checkpoint. Prepare or register them before resume"
            planner.differ((*path, name), problem)
    make = planner.plan(parts, entries, path, Mode.IN_PLACE)

    def restore() -> Any:
        _set_step(accelerator, make())
        return accelerator

    return restore


def _shuffling_generator(loader: Any) -> torch.Generator | None:
    generator = getattr(loader, "synchronized_generator", None) or getattr(loader.get_sampler(), "generator", None)
    return generator if isinstance(generator, torch.Generator) else None


def _loader_state(loader: Any) -> dict[str, Any]:
    # The loader of `skip_first_batches` runs in place of the prepared one.
    running = [each for each in loader.gradient_state.dataloader_references if each is not None]
    is_mid_epoch = any(each.dataset is loader.dataset and not each.end_of_dataloader for each in running)
    # A loader counts an epoch only once it is asked for the batch after the last.
    is_at_last_batch = loader.end_of_dataloader and any(each is loader for each in running)
    has_position = getattr(loader, "use_stateful_dataloader", False)
    if is_mid_epoch and not has_position:
        warn(
            "a prepared DataLoader will resume at the start of its epoch; pass "
            "DataLoaderConfiguration(use_stateful_dataloader=True), or call skip_first_batches after resume"
        )
    # Within an epoch the generator has already drawn that epoch's order, and could not draw it again.
    generator = None if is_mid_epoch else _shuffling_generator(loader)
    epoch = {"number": loader.iteration + is_at_last_batch, "generator": generator and generator.get_state()}
    return {**(loader.state_dict() if has_position else {}), _EPOCH: epoch}


def _restore_loader(loader: Any, state: dict[str, Any]) -> None:
    position = dict(state)
    epoch = position.pop(_EPOCH, None)
    if epoch:
        loader.set_epoch(epoch["number"])
    if position and getattr(loader, "use_stateful_dataloader", False):
        loader.load_state_dict(position)
        # This starts its iterator, whose seed must be drawn before the global generators are restored.
        loader.base_dataloader.state_dict()
        # Or a save before its next batch would record the position that it had when it was made.
        loader.dl_state_dict = position
    if epoch and epoch["generator"] is not None and (generator := _shuffling_generator(loader)):
        generator.set_state(epoch["generator"])


def _named_parameters(value: object) -> Iterator[tuple[str, object]]:
    for number, model in enumerate(value._models if isinstance(value, Accelerator) else ()):
        yield from ((f"models.{number}.{name}", parameter) for name, parameter in named_parameters(model))


ADAPTER = Adapter(live=_live, named_parameters=_named_parameters)

"""The adapter for DeepSpeed's engine and ZeRO's optimizers. Each rank saves and resumes its own partition."""

import inspect
from functools import partial
from typing import Any, NoReturn

import torch
from deepspeed import DeepSpeedEngine

from casckpt._format.contents import Path, Tree, Typed, entries_of
from casckpt._state.adapter import Adapter, Later, Mode, Stateful, Unsupported
from casckpt._state.frameworks.registry import note_built
from casckpt._state.frameworks.torch import holders, modules
from casckpt._state.restore.planner import Planner

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


def _stateful(value: object) -> Stateful | None:
    if isinstance(value, DeepSpeedEngine):
        meta = holders.meta([inner]) if (inner := _wrapped_optimizer(value)) else None
        get, plan = partial(_parts, value), partial(_plan_engine, value)
        return Stateful("object", get, None, meta, plan, unsaved=partial(_unsaved_gradients, value))
    if isinstance(value, torch.nn.Module) and _is_partitioned(value):
        return Stateful("module", _refuse_bare_module, None, plan=_refuse_bare_module)
    loader = getattr(type(value), "load_state_dict", None)
    is_own = inspect.isfunction(loader) and loader.__module__.startswith("deepspeed.")
    return _zero_optimizer(value) if loader and is_own and "state_dict_list" in loader.__code__.co_varnames else None


def _refuse_bare_module(*_: object) -> NoReturn:
    raise Unsupported("ZeRO-3 keeps this module's weights elsewhere. Put its engine into the state instead")


def _wrapped_optimizer(engine: Any) -> torch.optim.Optimizer | None:
    """Returns the optimizer that does the updates, if the engine has it inside one of DeepSpeed's."""
    inner = getattr(engine, "basic_optimizer", None)
    return inner if isinstance(inner, torch.optim.Optimizer) and inner is not engine.optimizer else None


def _note_built(value: Any, is_rollback: bool) -> None:
    if isinstance(value, DeepSpeedEngine):
        for part in (getattr(value, "basic_optimizer", None), value.lr_scheduler):
            note_built(part, is_rollback)


def _is_partitioned(module: torch.nn.Module) -> bool:
    return any(hasattr(parameter, "ds_id") for parameter in module.parameters())


def _zero_optimizer(optimizer: Any) -> Stateful:
    """Describes one of ZeRO's optimizers, whose state is this rank's partition."""
    ranks = torch.distributed.get_world_size(optimizer.dp_process_group)

    def get() -> object:
        if getattr(optimizer, "elastic_checkpoint", False):
            raise Unsupported("with elastic_checkpoint, no rank could resume from its own partition. Turn that off")
        return optimizer.state_dict()

    def put(state: object) -> None:
        # These let go of gathered copies of the weights, and gather the restored ones.
        getattr(optimizer, "checkpoint_event_prologue", tuple)()
        # The loader asks for the states of all ranks, and reads only this rank's.
        optimizer.load_state_dict([state] * ranks, load_from_fp32_weights=True)
        getattr(optimizer, "checkpoint_event_epilogue", tuple)()

    def plan(planner: Planner, saved: Tree, path: Path) -> Later | None:
        if isinstance(saved, Typed) and saved.meta not in (None, ranks):
            return planner.differ(path, f"has {ranks} partitions, but {saved.meta!r} in the checkpoint")
        return None

    return Stateful("object", get, put, ranks, plan, is_partitioned=ranks > 1)


def _parts(engine: Any) -> dict[str, object]:
    """Returns what `save_checkpoint` writes. Under ZeRO-3, the optimizer has the weights that it trains."""
    module = engine.module
    model = {"buffers": dict(module.named_buffers())} if _is_partitioned(module) else {"model": module}
    if frozen := _frozen_partitions(engine):
        model["frozen"] = frozen
    counters = {name: getattr(engine, name) for name in _COUNTERS}
    # The optimizer is restored after the frozen weights, and so drops their gathered copies too.
    return {**model, "optimizer": engine.optimizer, "scheduler": engine.lr_scheduler, **counters}


def _frozen_partitions(engine: Any) -> dict[str, torch.Tensor]:
    """Returns this rank's partitions of the ZeRO-3 weights that no optimizer holds."""
    trained = {id(parameter) for group in getattr(engine.optimizer, "fp16_groups", ()) for parameter in group}
    parameters = engine.module.named_parameters()
    return {name: each.ds_tensor for name, each in parameters if hasattr(each, "ds_id") and id(each) not in trained}


def _unsaved_gradients(engine: Any) -> str | None:
    # Accelerate tells the engine where the boundaries are, and has its own check.
    counts_itself = engine._is_gradient_accumulation_boundary is None
    if counts_itself and engine.micro_steps % engine.gradient_accumulation_steps():
        return "the engine does not give out the gradients that it is accumulating. Save only after an update"
    return None


def _plan_engine(engine: Any, planner: Planner, saved: Tree, path: Path) -> Later:
    """Plans the engine's parts in place, and then its counters."""
    if "global_steps" not in entries_of(saved) and planner.wants_all(path):
        return modules.plan_module(engine, planner, saved, path)  # The checkpoint has only a module's state.
    parts, entries = _parts(engine), entries_of(saved)
    if "frozen" not in entries:  # They are then left to the script.
        parts.pop("frozen", None)
    make = planner.plan(parts, entries, path, Mode.IN_PLACE)
    if inner := _wrapped_optimizer(engine):
        holders.plan_edits([inner], planner, saved, path)

    def restore() -> None:
        state = make()  # This restores the other parts in place.
        for name in _COUNTERS:
            setattr(engine, name, state[name])

    return restore


ADAPTER = Adapter(stateful=_stateful, note_built=_note_built)

"""DeepSpeed's engine, and ZeRO's optimizers. Each rank saves and resumes its own partition."""

import functools
import inspect
from typing import Any, NoReturn

import torch
from deepspeed import DeepSpeedEngine

from casckpt._format.contents import Path, Tree, Typed, entries_of
from casckpt._state.adapter import Adapter, Later, Live, Mode, Planning, Unsupported
from casckpt._state.frameworks.torch import holders, modules, note_built
from casckpt._state.frameworks.unsaved import require_whole

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


def _live(value: object) -> Live | None:
    if isinstance(value, DeepSpeedEngine):
        get, put = functools.partial(_engine_state, value), functools.partial(_set_counters, value)
        meta = holders.meta([inner]) if (inner := _wrapped_optimizer(value)) else None
        return Live("object", get, put, meta, functools.partial(_plan_engine, value))
    if isinstance(value, torch.nn.Module) and _is_partitioned(value):
        return Live("module", _refuse_bare_module, _refuse_bare_module, plan=_refuse_bare_module)
    loader = getattr(type(value), "load_state_dict", None)
    is_own = inspect.isfunction(loader) and loader.__module__.startswith("deepspeed.")
    return _zero_optimizer(value) if loader and is_own and "state_dict_list" in loader.__code__.co_varnames else None


def _refuse_bare_module(*_: object) -> NoReturn:
    raise Unsupported("ZeRO-3 keeps this module's weights elsewhere. Put its engine into the state instead")


def _wrapped_optimizer(engine: Any) -> torch.optim.Optimizer | None:
    """The optimizer that does the updates, if the engine has it inside one of DeepSpeed's."""
    inner = getattr(engine, "basic_optimizer", None)
    return inner if isinstance(inner, torch.optim.Optimizer) and inner is not engine.optimizer else None


def _note_built(value: Any, is_rollback: bool) -> None:
    if isinstance(value, DeepSpeedEngine):
        for part in (getattr(value, "basic_optimizer", None), value.lr_scheduler):
            note_built(part, is_rollback)


def _is_partitioned(module: torch.nn.Module) -> bool:
    return any(hasattr(parameter, "ds_id") for parameter in module.parameters())


def _zero_optimizer(optimizer: Any) -> Live:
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

    def plan(planner: Planning, saved: Tree, path: Path) -> Later | None:
        if isinstance(saved, Typed) and saved.meta not in (None, ranks):
            return planner.differ(path, f"has {ranks} partitions, but {saved.meta!r} in the checkpoint")
        return None

    return Live("object", get, put, ranks, plan, is_partitioned=ranks > 1)


def _parts(engine: Any) -> dict[str, object]:
    """What `save_checkpoint` writes. Under ZeRO-3, the optimizer has the weights that it trains."""
    module = engine.module
    model = {"buffers": dict(module.named_buffers())} if _is_partitioned(module) else {"model": module}
    if frozen := _frozen_partitions(engine):
        model["frozen"] = frozen
    counters = {name: getattr(engine, name) for name in _COUNTERS}
    # The optimizer is restored after the frozen weights, and so drops their gathered copies too.
    return {**model, "optimizer": engine.optimizer, "scheduler": engine.lr_scheduler, **counters}


def _frozen_partitions(engine: Any) -> dict[str, torch.Tensor]:
    trained = {id(parameter) for group in getattr(engine.optimizer, "fp16_groups", ()) for parameter in group}
    parameters = engine.module.named_parameters()
    return {name: each.ds_tensor for name, each in parameters if hasattr(each, "ds_id") and id(each) not in trained}


def _engine_state(engine: Any) -> dict[str, object]:
    # Accelerate tells the engine where the boundaries are, and has its own check.
    counts_itself = engine._is_gradient_accumulation_boundary is None
    is_accumulating = counts_itself and engine.micro_steps % engine.gradient_accumulation_steps()
    problem = "the engine does not give out the gradients that it is accumulating. Save only after an update"
    require_whole(engine, problem if is_accumulating else None)
    return _parts(engine)


def _set_counters(engine: object, state: dict[str, object]) -> None:
    """The other parts are restored in place."""
    for name in _COUNTERS:
        setattr(engine, name, state[name])


def _plan_engine(engine: Any, planner: Planning, saved: Tree, path: Path) -> Later | None:
    if "global_steps" not in entries_of(saved) and planner.wants_all(path):
        # The checkpoint has only a module's state.
        plan = modules.live(engine).plan
        return plan and plan(planner, saved, path)
    parts, entries = _parts(engine), entries_of(saved)
    if "frozen" not in entries:  # They are then left to the script.
        parts.pop("frozen", None)
    make = planner.plan(parts, entries, path, Mode.IN_PLACE)
    if inner := _wrapped_optimizer(engine):
        holders.plan_edits([inner], planner, saved, path)
    return lambda: _set_counters(engine, make())


ADAPTER = Adapter(live=_live, note_built=_note_built)

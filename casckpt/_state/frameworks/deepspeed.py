"""DeepSpeed's engine, and ZeRO's optimizers. Each rank saves and resumes its own partition."""

import dataclasses
import functools
import inspect
from typing import Any

import torch
from deepspeed import DeepSpeedEngine

from casckpt._base.errors import warn
from casckpt._format.contents import Path, Tree, Typed, entries_of
from casckpt._state.adapter import Adapter, Later, Live, Mode, Planning, Unsupported
from casckpt._state.frameworks.torch import modules

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


def _live(value: object) -> Live | None:
    if isinstance(value, DeepSpeedEngine):
        get, put = functools.partial(_engine_state, value), functools.partial(_set_counters, value)
        return Live("object", get, put, plan=functools.partial(_plan_engine, value))
    if isinstance(value, torch.nn.Module) and _is_partitioned(value):
        live = modules.live(value)

        def get_with_warning() -> object:
            warn("ZeRO-3 keeps this module's weights elsewhere, so they are not saved; put the engine in the state")
            return live.get()

        return dataclasses.replace(live, get=get_with_warning)
    loader = getattr(type(value), "load_state_dict", None)
    is_own = inspect.isfunction(loader) and loader.__module__.startswith("deepspeed.")
    return _zero_optimizer(value) if loader and is_own and "state_dict_list" in loader.__code__.co_varnames else None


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
    """What `save_checkpoint` writes. Under ZeRO-3, the optimizer has the weights."""
    module = engine.module
    model = {"buffers": dict(module.named_buffers())} if _is_partitioned(module) else {"model": module}
    counters = {name: getattr(engine, name) for name in _COUNTERS}
    return {**model, "optimizer": engine.optimizer, "scheduler": engine.lr_scheduler, **counters}


def _engine_state(engine: Any) -> dict[str, object]:
    if _is_partitioned(engine.module) and not all(each.requires_grad for each in engine.module.parameters()):
        warn("frozen weights are not saved under ZeRO-3; load them before resume, as when the run began")
    return _parts(engine)


def _set_counters(engine: object, state: dict[str, object]) -> None:
    """The other parts are restored in place."""
    for name in _COUNTERS:
        setattr(engine, name, state[name])


def _plan_engine(engine: Any, planner: Planning, saved: Tree, path: Path) -> Later | None:
    if "global_steps" not in entries_of(saved) and planner.wants_all(path):
        # From a module's state, which is also how casckpt 0.1 stored an engine.
        plan = modules.live(engine).plan
        return plan and plan(planner, saved, path)
    make = planner.plan(_parts(engine), entries_of(saved), path, Mode.IN_PLACE)
    return lambda: _set_counters(engine, make())


ADAPTER = Adapter(live=_live)

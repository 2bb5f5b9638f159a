"""Finds the adapter for a value, among those of the libraries that the program has imported."""

import functools
import importlib
import random
import sys
from collections.abc import Mapping
from typing import Any

from casckpt._state.adapter import Adapter, Arrays, Opened, Stateful

# Each is the name of a library, and of the module here that holds its `ADAPTER`. The first to recognise a value
# gets it, so a library goes before those that it builds on.
_FRAMEWORKS = ("numpy", "accelerate", "deepspeed", "keras", "mmengine", "transformers", "torch", "jax")

_arrays_by_type: dict[type, Arrays] = {}


@functools.cache
def installed_adapter(framework: str) -> Adapter | None:
    """Imports a library, and returns its adapter. Returns None if the library is not installed."""
    try:
        return adapter_of(framework)
    except ModuleNotFoundError:
        return None


@functools.cache
def adapter_of(framework: str) -> Adapter:
    """Imports a library, and returns its adapter."""
    found: Adapter = importlib.import_module(f"casckpt._state.frameworks.{framework}").ADAPTER
    return found


def adapters() -> list[Adapter]:
    """Returns the adapters of the libraries that are imported already. No live value can belong to another."""
    return [adapter_of(name) for name in _FRAMEWORKS if sys.modules.get(name)]


def arrays_of(value: object) -> Arrays | None:
    """Returns the functions that handle the value, if it is a dense array."""
    arrays = _arrays_by_type.get(type(value))
    if arrays is None:
        arrays = next(
            (each.arrays for each in adapters() if each.arrays and isinstance(value, each.arrays.types)), None
        )
        if arrays is None:
            return None
        _arrays_by_type[type(value)] = arrays
    return arrays if arrays.is_dense(value) else None


def as_stateful(value: Any) -> Stateful | None:
    """Recognises a library's stateful object, or anything else with `state_dict` and `load_state_dict`."""
    for adapter in adapters():
        if stateful := adapter.stateful(value):
            return stateful
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Stateful("random.Random", value.getstate, value.setstate)
    # An attribute dictionary answers to any name, or raises KeyError, so its class is asked instead.
    owner = type(value) if isinstance(value, Mapping | type) else value
    if callable(getattr(owner, "state_dict", None)) and callable(getattr(owner, "load_state_dict", None)):
        return Stateful("object", value.state_dict, value.load_state_dict)
    return None


def open_by_adapter(value: object) -> Opened | None:
    """Opens a library's container or small value."""
    return next(filter(None, (adapter.open(value) for adapter in adapters())), None)


def note_built(value: object, is_rollback: bool) -> None:
    """Has every adapter note the settings of the optimizers and schedulers that it finds in the value."""
    for adapter in adapters():
        adapter.note_built(value, is_rollback)

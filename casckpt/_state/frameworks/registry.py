"""Finds the adapters of the frameworks that the program uses."""

import importlib
import sys
from typing import Any

from casckpt._state.adapter import Adapter, Arrays

# Each is the name of a library, and of the module here that holds its `ADAPTER`. The first to recognise a value
# gets it, so a library goes before those that it builds on.
_FRAMEWORKS = ("numpy", "accelerate", "deepspeed", "keras", "mmengine", "transformers", "torch", "jax")


def adapter(framework: str) -> Adapter:
    """Imports the framework, which may raise ImportError."""
    found: Adapter = importlib.import_module(f"casckpt._state.frameworks.{framework}").ADAPTER
    return found


class Frameworks:
    """The adapters of the frameworks that are already imported: no value can belong to another."""

    def __init__(self) -> None:
        self.adapters = [adapter(name) for name in _FRAMEWORKS if sys.modules.get(name)]
        self._arrays = [each.arrays for each in self.adapters if each.arrays]
        self._by_type: dict[type, Arrays | None] = {}
        self.has_static_fields: dict[type, bool] = {}
        """For each class of namedtuple that has been met."""

    def of_array(self, value: Any) -> Arrays | None:
        kind = type(value)
        if kind not in self._by_type:
            self._by_type[kind] = next((each for each in self._arrays if isinstance(value, each.TYPES)), None)
        found = self._by_type[kind]
        return found if found and found.is_dense(value) else None

"""The settings that a user chose for an optimizer, as opposed to what training made of it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from casckpt._format.contents import INLINE_SIZE, Path, Tensor, Tree, bare, path_text
from casckpt._format.dtypes import numpy_dtype

BASE_RATES = frozenset({"base_lrs", "max_lrs", "base_momentums", "max_momentums", "base_values"})
"""The keys of a scheduler's state that hold the rates which it scales."""
INJECTED = "hyperparams"
"""The field of an optimizer's state in which `optax.inject_hyperparams` keeps them."""


def plain_setting(value: object) -> object:
    """A setting of the template, with arrays as numbers and sequences as tuples, for comparing and printing."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(plain_setting, value)) if isinstance(value, list | tuple) else value


def saved_setting(saved: Tree) -> object:
    """The same for a stored one. It can be read without fetching, as the manifest holds small tensors itself."""
    saved = bare(saved)
    if isinstance(saved, Tensor):
        blobs = [piece.blob for piece in saved.pieces]
        if len(blobs) != 1 or blobs[0].size > INLINE_SIZE or blobs[0].stored is None:
            return saved
        return plain_setting(np.frombuffer(blobs[0].stored, numpy_dtype(blobs[0].dtype)).reshape(saved.shape))
    return tuple(map(saved_setting, saved)) if isinstance(saved, list | tuple) else saved


def _is_comparable(setting: object) -> bool:
    if isinstance(setting, tuple):
        return all(map(_is_comparable, setting))
    return setting is None or isinstance(setting, int | float | str)


def overwritten(path: Path, settings: list[tuple[str, object, object]]) -> list[str]:
    """A warning, unless the settings agree. Each is a name, the template's value and the checkpoint's."""
    changes = dict.fromkeys(
        f"{name}={own!r} becomes {saved!r}"
        for name, own, saved in settings
        if _is_comparable(own) and _is_comparable(saved) and own != saved
    )
    if not changes:
        return []
    return [
        f"resume overwrites options of {path_text(path)} with the checkpoint's: {', '.join(list(changes)[:10])}. "
        "Pass keep_hyperparameters=True to keep yours"
    ]


def overwritten_injected(
    path: Path, own: Mapping[str, object], saved: Mapping[str, Tree], fields: Mapping[str, Any]
) -> list[str]:
    """The same for those of optax. One that follows a schedule is computed afresh at each step."""
    constant = own.keys() & saved.keys() - set(fields.get("hyperparams_states", ()))
    return overwritten(
        path, [(name, plain_setting(own[name]), saved_setting(saved[name])) for name in sorted(constant)]
    )

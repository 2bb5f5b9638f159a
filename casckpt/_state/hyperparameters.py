"""Decides which of an optimizer's settings hold after a resume: the script's or the checkpoint's.

Training moves settings too, through a scheduler or by hand. So an edit shows only between what two scripts *built*,
and each step records that beside the state.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from casckpt._format.contents import INLINE_SIZE, LiveBlob, Tensor, Tree, Typed, bare, entries_of
from casckpt._format.dtypes import numpy_dtype

Settings = dict[str, Any]
"""Plain values by name. Where they say what was built, one that is not known is absent."""

BASE_RATES = frozenset({"base_lrs", "max_lrs", "base_momentums", "max_momentums", "base_values"})
"""The keys of a scheduler's state that hold the rates which it scales."""
RECORD = "built"
"""The key in a node's `meta` for the settings that it was built with."""
_OVERRULED = "<overruled>"
"""In such a record: the names for which `keep_hyperparameters=False` put another value in place of the script's."""

built_with: "WeakKeyDictionary[object, list[Settings]]" = WeakKeyDictionary()
"""For each optimizer and scheduler that casckpt has seen in this process: the settings of each of its groups."""


@dataclass(frozen=True)
class Intent:
    """What the caller of `resume` said about hyperparameters."""

    keep_hyperparameters: bool | None = None
    may_differ: bool = False
    """Whether the user may have changed them on purpose, as in a fork."""


@dataclass
class SettingsChoice:
    """What was decided for one parameter group or one scheduler."""

    applied: Settings = field(default_factory=dict)
    """The script's values that replace the checkpoint's."""
    built: Settings = field(default_factory=dict)
    """What later steps are to record."""
    edits: list[str] = field(default_factory=list)
    """In words, the changes of which nobody has said whether they are meant."""


def edits_apply(intent: Intent) -> bool:
    """Whether the settings that the script changed replace the checkpoint's."""
    return intent.may_differ if intent.keep_hyperparameters is None else intent.keep_hyperparameters


def choose(intent: Intent, *, now: Settings, built: Settings, saved: Settings, saved_built: Settings) -> SettingsChoice:
    """Compares the script's settings, as they are `now` and as it `built` them, with the same two of a checkpoint."""
    choice = SettingsChoice()
    overruled = set(saved_built.get(_OVERRULED, ()))
    for name in now:
        own = built.get(name, now[name])
        is_known = name in built and name in saved_built
        is_in_use = not differs(own, saved.get(name, own))
        is_changed = differs(own, saved_built[name]) if is_known else not is_in_use
        if edits_apply(intent):
            if is_changed or (intent.keep_hyperparameters and name in overruled):
                choice.applied[name] = own
                overruled.discard(name)
        elif is_changed and not is_in_use:
            if intent.keep_hyperparameters is not None:
                overruled.add(name)
            elif is_known:
                choice.edits.append(f"{name}={own!r:.80} ({saved_built[name]!r:.80} in the checkpoint)")
        if name in built:
            choice.built[name] = own
        elif name in saved_built and name not in choice.applied:
            choice.built[name] = saved_built[name]
    if overruled:
        choice.built[_OVERRULED] = tuple(sorted(overruled))
    return choice


def refusal(choices: list[SettingsChoice]) -> str | None:
    """Says why an object with these groups cannot be resumed without a word from the user, if that is so."""
    edits = list(dict.fromkeys(edit for choice in choices for edit in choice.edits))
    if not edits:
        return None
    return (
        f"was built with {', '.join(edits[:10])}. Give resume keep_hyperparameters=True to go on with your values, "
        "or keep_hyperparameters=False for the checkpoint's"
    )


def note(owner: object, now: list[Settings], certain: list[Settings], is_rollback: bool) -> None:
    """Remembers what `owner` was built with, as a resume begins. `certain` is what can be told by looking at it.

    An object that was seen before keeps its record. But a setting that has moved since may be an edit for a new
    run, so its record is dropped, unless this is a run going back to one of its own steps.
    """
    if owner not in built_with:
        built_with[owner] = certain
    elif not is_rollback:
        built_with[owner] = [unmoved(built, group) for built, group in zip(built_with[owner], now, strict=False)]


def unmoved(built: Settings, now: Settings) -> Settings:
    """Returns those of the `built` settings that still have their values."""
    return {name: value for name, value in built.items() if not differs(value, now.get(name, value))}


def differs(one: object, other: object) -> bool:
    """Whether two settings differ. Floats need to agree only as float32, in which some frameworks keep them."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) != len(other) or any(map(differs, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return not math.isclose(one, other, rel_tol=2e-7)
    return one != other


def plain_settings(values: Mapping[Any, object]) -> Settings:
    """Returns the live or stored values that can be compared, with arrays as numbers and lists as tuples."""
    plain = {name: _plain(value) for name, value in values.items() if isinstance(name, str)}
    return {name: value for name, value in plain.items() if _is_comparable(value)}


def record_in(saved: Tree) -> Tree:
    """Returns what a stored node was built with, or None if it does not say."""
    return entries_of(saved.meta).get(RECORD) if isinstance(saved, Typed) else None


def _plain(value: Any) -> object:
    """Returns a setting as numbers and tuples, as far as it can be turned into those."""
    if isinstance(value, Typed) and isinstance(bare(value), Tensor | dict | list | tuple):
        value = bare(value)
    if isinstance(value, Tensor):
        # The manifest holds small tensors itself, so nothing is fetched.
        blobs = [piece.blob for piece in value.pieces]
        if len(blobs) != 1 or blobs[0].size > INLINE_SIZE or isinstance(blobs[0], LiveBlob):
            return value
        value = np.frombuffer(blobs[0].stored, numpy_dtype(blobs[0].dtype)).reshape(value.shape)
    if hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) <= INLINE_SIZE:
        value = value.tolist()
    if isinstance(value, dict):
        value = list(value.items())
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _is_comparable(setting: object) -> bool:
    if isinstance(setting, tuple):
        return len(setting) <= INLINE_SIZE and all(map(_is_comparable, setting))
    return setting is None or (type(setting) in (bool, int, float, str) and setting == setting)

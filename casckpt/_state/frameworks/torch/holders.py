"""Objects whose `state_dict()` holds that of an optimizer, as a training script's own state class does."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer

from casckpt._format.contents import Path, Tree, bare, entries_of, items_of
from casckpt._state.adapter import Stateful
from casckpt._state.frameworks.torch import options
from casckpt._state.hyperparameters import RECORD, record_in
from casckpt._state.restore.planner import Planner

_MOST_SEARCHED, _DEEPEST_SEARCHED = 100, 3


def held_optimizers(value: object) -> list[Optimizer]:
    """Returns the optimizers among a stateful object's attributes, or in a short list or dict there."""
    if not all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict")):
        return []
    found: list[object] = []
    for attribute in getattr(value, "__dict__", {}).values():
        if type(attribute) in (list, tuple, dict) and len(attribute) <= _MOST_SEARCHED:
            found += attribute.values() if type(attribute) is dict else attribute
        else:
            found.append(attribute)
    return list(dict.fromkeys(filter(options.has_options, found)))


def stateful(value: Any) -> Stateful | None:
    """Recognises an object that holds an optimizer. Its own loader restores it, and then the script's edits apply."""
    optimizers = held_optimizers(value)

    def plan(planner: Planner, saved: Tree, path: Path) -> None:
        plan_edits(optimizers, planner, saved, path)

    return Stateful("object", value.state_dict, value.load_state_dict, meta(optimizers), plan) if optimizers else None


def meta(optimizers: Sequence[Optimizer]) -> Tree:
    """Returns the holder's `meta`, which records what its optimizers were built with."""
    return {RECORD: [options.record(optimizer) for optimizer in optimizers]}


def plan_edits(optimizers: Sequence[Optimizer], planner: Planner, saved: Tree, path: Path) -> None:
    """Plans the script's edits to the optimizers, unless their holder only refers to them and does not save them."""
    states = list(_saved_groups(saved))
    records = dict(enumerate(items_of(record_in(saved))))
    if list(map(len, states)) != [len(optimizer.param_groups) for optimizer in optimizers]:
        return
    for number, (optimizer, groups) in enumerate(zip(optimizers, states, strict=True)):
        edits = options.OptimizerEdits(optimizer)
        # Several may be saved in another order than that of the attributes, so the record's values stand in for them.
        record = records.get(number)
        if len(optimizers) > 1:
            groups = [entries_of(group) for group in items_of(entries_of(record).get("groups"))]
        if len(groups) != len(optimizer.param_groups):
            continue
        if problem := edits.choose(planner.intent, groups, record):
            planner.differ(path, f"holds an optimizer that {problem}")
        planner.last.insert(0, edits.apply)  # Before any scheduler follows it.


def _saved_groups(tree: Tree, depth: int = 0) -> Iterator[list[dict[Any, Tree]]]:
    """Yields the parameter groups of each optimizer's state that lies near the top of a stored tree."""
    inner = bare(tree)
    if isinstance(inner, dict) and "param_groups" in inner:
        yield [entries_of(group) for group in items_of(inner["param_groups"])]
    elif isinstance(inner, dict | list | tuple) and len(inner) <= _MOST_SEARCHED and depth < _DEEPEST_SEARCHED:
        for child in inner.values() if isinstance(inner, dict) else inner:
            yield from _saved_groups(child, depth + 1)

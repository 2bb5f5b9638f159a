"""Restores a checkpoint into live state, in three steps of which only the last changes anything."""

from collections import Counter
from collections.abc import MutableMapping
from typing import Any

from casckpt._base.errors import CasckptError, UsageError, warn
from casckpt._format.contents import MAX_DEPTH, Contents, Fetcher, Path, Ranks, Tree, bare, path_text
from casckpt._format.selection import Patterns, Selection
from casckpt._state.adapter import Later, Mode, Unsupported
from casckpt._state.containers import plain_key
from casckpt._state.generators import set_global_states
from casckpt._state.ranks import choose
from casckpt._state.restore.build import malformed_is_damage
from casckpt._state.restore.planner import Planner

_MOST_LISTED = 40
_MOST_FOR_ONE_ENTRY = 10


class Plan:
    def __init__(self, state: MutableMapping[Any, Any], planner: Planner) -> None:
        self._state, self._planner = state, planner
        self.entries: dict[Any, Later] = {}
        self.rng: Later | None = None
        self.warnings: list[str] = []

    def fetch(self, fetcher: Fetcher) -> None:
        """Reads and checks all that is needed. Short of memory, `apply` reads from `fetcher` again."""
        self._planner.reader.fetch(fetcher, may_defer=True)

    def apply(self) -> None:
        for message in self.warnings:
            warn(message)
        doing = ""
        try:
            for key in list(self.entries):
                doing = repr(key)
                self._state[key] = self.entries.pop(key)()
            doing = "the random number generators"
            for restore in self._planner.last:
                restore()
            if self.rng:
                set_global_states(self.rng())
        except Exception as error:
            raise CasckptError(
                f"restoring {doing} failed, so the state is partly restored; build it afresh before "
                f"using it. The cause: {type(error).__name__}: {error}"
            ) from error


def plan_restore(
    state: Any,
    contents: Contents,
    *,
    only: Patterns | None = None,
    rank: int = 0,
    ranks: int = 1,
    keep_hyperparameters: bool = False,
    may_differ: bool = False,
) -> Plan:
    """Raises one `UsageError` with every difference. Reads no tensor and changes nothing."""
    if not isinstance(state, MutableMapping):
        raise UsageError(
            f"resume needs a dict to restore into, such as {{'model': model}}, not a {type(state).__name__}"
        )
    selection = None if only is None else Selection(only)
    if selection:
        contents = selection.subset(contents)
    saved = bare(contents.tree)
    if type(saved) is not dict:
        raise UsageError("this checkpoint holds no dict to resume from. Read it with load() or restore_files()")
    try:
        keys = {plain_key(key, MAX_DEPTH): key for key in state}
    except Unsupported as reason:
        raise UsageError(f"cannot resume into this state: {reason}") from None
    planner = Planner(selection)
    plan = Plan(state, planner)
    if unused := [name for name in saved if name not in keys]:
        names = ", ".join(map(repr, unused[:_MOST_LISTED]))
        plan.warnings.append(f"not restored, as the state has no such entry: {names}. Pass only=... if that is meant")
    saved = _own_part({name: saved[name] for name in keys if name in saved}, planner, rank, ranks)
    with malformed_is_damage():
        for name, key in keys.items():
            if name in saved:
                plan.entries[key] = planner.plan(state[key], saved[name], (name,), Mode.IN_PLACE)
            else:
                planner.lacks((name,))
        _plan_generators(plan, planner, contents.rng, rank, ranks)
    if planner.differences:
        raise UsageError(
            "the state does not match the checkpoint, so nothing was restored:\n  "
            + "\n  ".join(_listed(planner.differences))
            + "\nBuild the state as it was saved, or name the entries to restore with only=[...]"
        )
    return plan


def _listed(differences: list[tuple[Path, str]]) -> list[str]:
    """A few for each entry, so that one wrong model does not hide the rest."""
    lines: list[str] = []
    counts: Counter[Path] = Counter()
    for path, problem in differences:
        counts[path[:1]] += 1
        if counts[path[:1]] <= _MOST_FOR_ONE_ENTRY and len(lines) < _MOST_LISTED:
            lines.append(f"{path_text(path)} {problem}")
    left_out = len(differences) - len(lines)
    return [*lines, f"and {left_out} more"] if left_out else lines


def _own_part(saved: Tree, planner: Planner, rank: int, ranks: int) -> Tree:
    def pick(path: Path, values: list[Tree]) -> Tree:
        if len(values) == ranks:
            return values[rank]
        planner.differ(path, f"differs between the {len(values)} ranks that saved it, so {ranks} cannot share it out")
        return values[0]

    return choose(saved, pick)


def _plan_generators(plan: Plan, planner: Planner, states: Tree, rank: int, ranks: int) -> None:
    if type(states) is Ranks:
        if len(states.values) != ranks:
            plan.warnings.append(
                f"the global random number generators were not restored: {len(states.values)} ranks "
                f"saved different states, and there are now {ranks}"
            )
            return
        states = states.values[rank]
    if states is not None:
        plan.rng = planner.builder.plan(states)

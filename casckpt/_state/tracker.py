"""What a run has to remember about its state from one `resume` or `save` to the next."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from casckpt._base.errors import UsageError
from casckpt._format.contents import Contents, Tree, entries_of
from casckpt._format.selection import Selection
from casckpt._state.classes import classes_within
from casckpt._state.containers import search_for_optimizers
from casckpt._state.frameworks.optax import InjectedSettings
from casckpt._state.frameworks.registry import note_built
from casckpt._state.hyperparameters import Intent
from casckpt._state.keys import plain_key
from casckpt._state.restore.plan import RestorePlan, plan_restore
from casckpt._state.save.capture import Capture, capture, measure

_MOST_LISTED = 12


class StateTracker:
    """Captures and restores one run's state.

    It remembers how the script built the state, so that a first save can tell what would not come back and a resume
    can tell which hyperparameters were edited. It also refuses a save that would drop an entry of the resumed step.
    """

    def __init__(self) -> None:
        self._fresh_classes: set[type] | None = None
        """The classes in the state as the script builds it. They are unknown unless it calls `resume`."""
        self._injected = InjectedSettings()
        self._has_step = False
        self._inherited: list[Tree] = []
        """The entries of the resumed step, until a save has been checked against them."""
        self._resumed: set[Tree] = set()
        """The entries that `resume` was given."""

    def before_resume(self, state: Mapping[Any, object], keep_hyperparameters: bool | None) -> None:
        """Notes the state as the script built it. Call it as each resume begins, also that of an empty run."""
        is_rollback = self._has_step and not keep_hyperparameters
        parts = []
        for path, value in search_for_optimizers(state):
            note_built(value, is_rollback)  # At once: the search goes on to ask the value what it is.
            parts.append((path, value))
        self._injected.note(parts, is_rollback)
        if self._fresh_classes is None:
            self._fresh_classes = classes_within(state)

    def plan_restore(
        self, state: object, contents: Contents, only: Selection | None, intent: Intent, rank: int, ranks: int
    ) -> RestorePlan:
        """Plans a resume from `contents`, or raises with every difference. It changes nothing in the state."""
        contents = replace(contents, tree=self._injected.choose(contents.tree, only, intent))
        return plan_restore(
            state, contents, only=only.patterns if only else None, rank=rank, ranks=ranks, intent=intent
        )

    def after_resume(self, state: Mapping[Any, object], inherited: list[Tree]) -> None:
        """Notes that a plan was applied. `inherited` names the step's entries that the next save must not drop."""
        self._injected.adopt_choice()
        self._has_step = True
        self._inherited = inherited
        if inherited:
            self._resumed |= set(map(plain_key, state))

    def measure(self, state: object, rank: int, ranks: int, keeps_replicas: bool) -> tuple[int, int]:
        """Estimates the size of the state's snapshot, as the arguments for `Stager.prepare`."""
        return measure(state, rank, ranks, keeps_replicas)

    def capture(self, state: object, rank: int, ranks: int, keeps_replicas: bool, *, is_first: bool) -> Capture:
        """Returns what this rank saves of the state. See `capture` for the arguments."""
        captured = capture(state, rank, ranks, keeps_replicas, check=is_first, fresh_classes=self._fresh_classes)
        self._has_step = True
        if self._injected.built:
            captured.tree = self._injected.record(captured.tree)
        return captured

    def flags(self, captured: Capture) -> dict[str, bool]:
        """Returns a flag for each inherited entry: whether this rank has restored it or is saving it."""
        saved = entries_of(captured.tree)
        return {_flag_name(name): name in saved or name in self._resumed for name in self._inherited}

    def before_storing(self, flags: Collection[str]) -> None:
        """Refuses to drop an entry. It takes the flags that any rank has raised, so that all ranks refuse alike."""
        dropped = [name for name in self._inherited if _flag_name(name) not in flags]
        if dropped:
            raise UsageError(
                f"the step that was resumed has {', '.join(map(repr, dropped[:_MOST_LISTED]))}, which the state lacks, "
                "so this save would drop it. Put it in the state before resume; to give it up, name the entries to "
                "restore with resume(state, only=[...])"
            )
        self._inherited = []


def _flag_name(entry: Tree) -> str:
    return f"knows the entry {entry!r}"

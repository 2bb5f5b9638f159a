"""What a run's saves are held to, given how it was resumed."""

from collections.abc import Collection, Mapping
from typing import Any

from casckpt._base.errors import UsageError
from casckpt._format.contents import MAX_DEPTH, Tree, entries_of
from casckpt._state.classes import classes_within
from casckpt._state.containers import plain_key
from casckpt._state.save.capture import Capture

_MOST_LISTED = 12


class StateGuard:
    """Its refusals go by the flags of a save's barrier, which any rank may raise, so that all ranks raise alike."""

    def __init__(self) -> None:
        self.fresh_classes: set[type] | None = None
        """Those in the state as the script builds it, for `capture`. None unless it called `resume`."""
        self._inherited: list[Tree] = []
        self._resumed: set[Tree] = set()

    def before_resume(self, state: Mapping[Any, object]) -> None:
        if self.fresh_classes is None:
            self.fresh_classes = classes_within(state)

    def after_resume(self, state: Mapping[Any, object], inherited: list[Tree]) -> None:
        """`inherited` names the entries of the restored step that the next save must not drop unawares."""
        self._inherited = inherited
        if inherited:
            self._resumed |= {plain_key(key, MAX_DEPTH) for key in state}

    def flags(self, captured: Capture) -> dict[str, bool]:
        saved = entries_of(captured.tree)
        return {_knows(name): name in saved or name in self._resumed for name in self._inherited}

    def before_storing(self, flags: Collection[str]) -> None:
        """Refuses to drop an entry that no rank has restored or is saving."""
        dropped = [name for name in self._inherited if _knows(name) not in flags]
        if dropped:
            raise UsageError(
                f"the step that was resumed has {', '.join(map(repr, dropped[:_MOST_LISTED]))}, which the state lacks, "
                "so this save would drop it. Put it in the state before resume; to give it up, name the entries to "
                "restore with resume(state, only=[...])"
            )
        self._inherited = []


def _knows(name: Tree) -> str:
    return f"knows the entry {name!r}"

"""The two halves of `StateTracker`, until `_run` uses that."""

from typing import Any

from casckpt._state.classes import classes_within
from casckpt._state.save import capture
from casckpt._state.tracker import StateTracker


class StateGuard(StateTracker):
    fresh_classes: set[type] | None = None

    def before_resume(self, state: Any, keep_hyperparameters: bool | None = None) -> None:
        if self.fresh_classes is None:
            self.fresh_classes = classes_within(state)


class Built(StateTracker):
    note = StateTracker.before_resume

    def settle(self, *arguments: Any) -> Any:
        return self._injected.choose(*arguments)

    def restored(self) -> None:
        self.after_resume({}, [])

    def record(self, tree: Any) -> Any:
        self._has_step = True
        return self._injected.record(tree)


def measure(*arguments: Any) -> tuple[int, bool, int]:
    nbytes, unshared = capture.measure(*arguments)
    return nbytes, False, unshared

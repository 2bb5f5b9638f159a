"""What to do when an object holds something that a save cannot get at."""

from weakref import WeakSet

from casckpt._base.errors import warn
from casckpt._state.adapter import Unsupported

_saved_before: "WeakSet[object]" = WeakSet()


def require_whole(owner: object, problem: str | None) -> None:
    """Refuses the first save of `owner` if there is a `problem`. A later one may be a run's last, so it only warns."""
    if problem and owner not in _saved_before:
        raise Unsupported(problem)
    if problem:
        warn(f"this step is saved, but will not resume exactly: {problem}")
    _saved_before.add(owner)

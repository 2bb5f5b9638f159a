"""What a write does when its store is full."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from casckpt._base.errors import CasckptError, NoSpaceError
from casckpt._store.gc.collector import Collector
from casckpt._store.gc.prune import Report, prune
from casckpt._store.history.history import History
from casckpt._store.history.retention import Policy

T = TypeVar("T")


def make_room(collector: Collector, run: str, policy: Policy | None = None, report: Report | None = None) -> None:
    """Frees what failed and dead writers left, and the steps that `policy` has already given up."""
    collector.expects_garbage = True
    with suppress(CasckptError):  # The write's own error is the one to report.
        collector.repo.transact(
            "Make room", lambda: prune(collector, History(run), policy, report=report, is_full=True)
        )


def retrying_if_full(write: Callable[[], T], free_space: Callable[[], None]) -> T:
    """Calls `write`, and once more after `free_space` if the store is full. If that fails too, it frees what it put."""
    try:
        return write()
    except NoSpaceError:
        free_space()
    try:
        return write()
    except NoSpaceError:
        free_space()
        raise

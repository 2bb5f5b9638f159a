"""Groups the changes to a Hub repo into commits, each of which lands whole or not at all."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from casckpt._backends import retry
from casckpt._base.errors import ConflictError

if TYPE_CHECKING:
    from casckpt._store.repo.repo import Repository

T = TypeVar("T")

_ATTEMPTS = 8
_SECONDS_TO_COMMIT = 60.0


def transact(repo: "Repository", message: str, work: Callable[[], T], on_landing: list[Callable[[], None]]) -> T:
    """Does `work` as one commit, and again if another got in first. Then it calls what `work` put in `on_landing`."""

    def attempt() -> T:
        on_landing.clear()
        try:
            with repo.backend.transaction(message):
                result = work()
                repo.expect_answer(_SECONDS_TO_COMMIT)
        except BaseException:
            repo.format = 0  # The format object may have been part of what did not land.
            raise
        repo.index.pending.clear()
        while on_landing:
            on_landing.pop(0)()
        return result

    for number in range(1, _ATTEMPTS):
        try:
            return repo.retrying(attempt)
        except ConflictError:
            retry.pause(repo.backend.retry_delays[0] * number)
    return attempt()

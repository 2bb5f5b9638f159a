"""All the uploaders of one run: making them, and waiting for them together."""

from collections.abc import Sequence

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, TransientError, warn_from_thread
from casckpt._base.progress import progress_bar
from casckpt._run.publish.export import PublishExport
from casckpt._run.publish.publish import Publish
from casckpt._run.push.sync import RemoteSync
from casckpt._run.push.uploader import Uploader
from casckpt._run.schedule import Schedule
from casckpt._store.repo.repo import Repository

LAST_PUSH_PATIENCE = 20.0
"""Seconds in which `close` starts another attempt at a remote that may come back."""


def make_uploaders(
    syncs: Sequence[RemoteSync], publishes: Sequence[Publish], run: str, local: Repository, schedule: Schedule
) -> list[Uploader]:
    """Returns an uploader for each remote and each `Publish`. Only the first rank has any."""
    stores = {
        sync: Uploader(sync, schedule, required=sync.settings.required, strict=sync.settings.strict) for sync in syncs
    }
    exports = [
        Uploader(PublishExport(each, run, local, stores), schedule, required=each.required) for each in publishes
    ]
    return [*stores.values(), *exports]


def check_access(uploaders: Sequence[Uploader], deadline: float) -> None:
    """Waits for each destination's check at the start, and raises what should stop the run before it trains."""
    for uploader in uploaders:
        clock.wait_for(uploader.probe, deadline - clock.monotonic())
    for uploader in uploaders:
        if objection := uploader.objection_to_start():
            raise objection


def await_deliveries(
    uploaders: Sequence[Uploader], deadline: float, *, recheck: bool = False, retry: bool = False, is_late: bool = False
) -> list[CasckptError]:
    """Waits until all that is owed has been delivered, and returns the failures of the required destinations.

    With `recheck`, each then makes sure that its newest steps are whole. With `retry`, a required one that may come
    back gets further attempts. A job that `is_late` waits for none that has fallen silent.
    """
    retry_until = min(clock.monotonic() + LAST_PUSH_PATIENCE, deadline) if retry else 0
    tickets = {uploader: uploader.hurry(recheck=recheck) for uploader in uploaders}
    failures = []
    with progress_bar("Pushing", [uploader.destination.remote.meter for uploader in uploaders]):
        for uploader, ticket in tickets.items():
            is_patient = uploader.required and not is_late
            failure = uploader.await_delivery(ticket, deadline, is_patient=is_patient)
            while is_patient and isinstance(failure, TransientError) and clock.monotonic() < retry_until:
                clock.sleep(max(0, min(failure.retry_after or 1, retry_until - clock.monotonic())))
                failure = uploader.await_delivery(uploader.hurry(), deadline, is_patient=True)
            failures += _errors_to_raise(uploader, failure)
    return failures


def objections_to_end(uploaders: Sequence[Uploader]) -> list[CasckptError]:
    """Returns what the required destinations will never get, now that training has run to its end."""
    return [error for each in uploaders for error in _errors_to_raise(each, each.destination.objection_to_end())]


def _errors_to_raise(uploader: Uploader, failure: CasckptError | None) -> list[CasckptError]:
    """Returns the failure of a required destination, and only warns of any other's."""
    if failure and not uploader.required:
        warn_from_thread(str(failure))
    return [failure] if failure and uploader.required else []

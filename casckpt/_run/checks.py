"""The refusals of a save that come only once its step is stored, so that they do not cost it."""

import shlex
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from casckpt._base.errors import CasckptError, UsageError
from casckpt._format.selection import Selection
from casckpt._run.best_metric import BestMetricCheck
from casckpt._run.push.sync import RemoteSync
from casckpt._run.push.uploader import Uploader
from casckpt._store.history.commit import Draft
from casckpt._store.history.retention import Keep
from casckpt._store.repo.renames import notices
from casckpt._store.repo.repo import Repository


class SaveChecks:
    """Checks each save against the run's rules and remotes. Every rank raises flags, and the first one decides."""

    def __init__(
        self, run: str, keep: Keep | None, local: Repository, syncs: Sequence[RemoteSync], uploaders: Sequence[Uploader]
    ) -> None:
        self._run, self._local, self._uploaders = run, local, uploaders
        self._views = [local, *(sync.remote for sync in syncs)]
        rules = {each.best: each for each in (keep, *(sync.keep for sync in syncs)) if each and each.best}
        self._best_checks = [BestMetricCheck(each, run, self._views) for each in rules.values()]
        self.best_metrics = [check.metric for check in self._best_checks]
        self._selected = [str(path) for sync in syncs if sync.reduction.only for path in sync.reduction.only.patterns]
        """The paths that the remotes' `only` names, which the first save has to have."""

    def may_refuse(self, draft: Draft) -> bool:
        """Tells, before the step is stored, whether `refusal` may find something."""
        return bool(
            self._selected
            or self._rename()
            or any(check.look_alike(draft.metrics) for check in self._best_checks)
            or any(uploader.may_object() for uploader in self._uploaders)
        )

    def flags(self, draft: Draft) -> dict[str, bool]:
        """Returns which of the paths that a remote selects are in this rank's share of the state."""
        return {f"has {path}": Selection(path.lstrip("! ")).matches_in(draft.contents) for path in self._selected}

    def unmatched_path(self, step: int, flags: Collection[str]) -> UsageError | None:
        """Returns, once, the refusal of a remote's `only` that names nothing on any rank."""
        missing = [path for path in self._selected if f"has {path}" not in flags]
        self._selected = []
        if not missing:
            return None
        return UsageError(
            f"step {step} is saved locally, but a remote's only={missing[0]!r} matches nothing in it, so "
            "nothing can be pushed there; name an entry of the state, such as 'model'"
        )

    def refusal(self, draft: Draft, await_offer: Callable[[], None] | None) -> CasckptError | None:
        """Returns, on the first rank, a reason not to train on. `await_offer` is for `Uploader.objection_to_save`."""
        if rename := self._rename():
            return rename
        for check in self._best_checks:
            if refusal := check.refusal(draft):
                return refusal
        for uploader in self._uploaders:
            if failure := uploader.objection_to_save(await_offer):
                message = f"step {draft.step} is saved locally, but a push to {uploader.url} failed: {failure}"
                return type(failure)(message)
        return None

    def note_save(self, draft: Draft) -> None:
        """Notes, on the first rank, a save that has passed."""
        for check in self._best_checks:
            check.note_save(draft)

    def conclude(self) -> None:
        """Makes the last checks, on the first rank, of a run that has saved and is closed."""
        with suppress(CasckptError):  # A rename may have come during the last save. The steps are stored.
            self._local.refresh(packs=False, run=self._run)
        if rename := self._rename():
            raise rename
        for check in self._best_checks:
            check.warn_if_absent()

    def _rename(self) -> UsageError | None:
        """Returns the refusal to go on under a name that a store has given up, as far as the last listings show."""
        for view in self._views:
            if view.listing.renames and (found := notices(view, self._run, "to")):
                command = shlex.join(["casckpt", "mv", self._local.url, self._run, found[0].other])
                return UsageError(
                    f"run {self._run!r} was renamed to {found[0].other!r} in {view.url} while this job ran. Its saves "
                    f"since are stored under the old name: move them with `{command}`, and go on under the new one"
                )
        return None

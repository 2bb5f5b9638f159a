"""The refusals of a save that come only once its step is stored, so that they do not cost it."""

import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress

from casckpt._base.errors import CasckptError, UsageError
from casckpt._format.selection import Selection
from casckpt._run.best_metric import BestMetricWatch
from casckpt._run.push.uploads import Uploads
from casckpt._run.save_thread import SaveThread
from casckpt._run.snapshot import Snapshot
from casckpt._store.history.commit import Draft
from casckpt._store.history.retention import Keep
from casckpt._store.repo.renames import notices
from casckpt._store.repo.repo import Repository

MAY_REFUSE = "may refuse"
"""The flag by which a rank asks all to hear `SaveChecks.refuse`."""


class SaveChecks:
    """Checks each save against the run's rules and remotes. The first rank decides, and the others raise flags."""

    def __init__(self, run: str, keep: Keep | None, local: Repository, uploads: Uploads, *, is_leader: bool) -> None:
        self._uploads, self._is_leader = uploads, is_leader
        syncs = [store.destination for store in uploads.stores]
        rules = {each.best: each for each in (keep, *(sync.keep for sync in syncs)) if each and each.best}
        self._run, self._has_saved = run, False
        self._views = views = [local, *(sync.remote for sync in syncs)]
        self._watches = [BestMetricWatch(each, run, views) for each in rules.values()]
        self._unmatched = [str(path) for sync in syncs if sync.reduction.only for path in sync.reduction.only.patterns]
        """What the remotes' `only` names, until a save has shown that it is there."""

    @property
    def best_metrics(self) -> list[str]:
        return [watch.metric for watch in self._watches]

    def flags(self, snapshot: Snapshot) -> dict[str, bool]:
        """What this rank can tell before the step is stored."""
        draft = snapshot.draft
        reasons = [
            snapshot.refuse_once_stored,
            self._unmatched,
            self._rename(),
            *(watch.look_alike(draft.metrics) for watch in self._watches),
            *(uploader.may_object for uploader in self._uploads.active),
        ]
        matches = {f"has {path}": Selection(path.lstrip("! ")).matches_in(draft.contents) for path in self._unmatched}
        return {MAY_REFUSE: any(reasons), **matches}

    def refuse(self, snapshot: Snapshot, flags: Collection[str], thread: SaveThread, *, is_offline: bool) -> None:
        """Raises the first reason not to train on. `flags` are those of all ranks."""
        draft = snapshot.draft
        unmatched, self._unmatched = self._unmatched, []
        if snapshot.refuse_once_stored:
            thread.await_write()
            snapshot.refuse_once_stored()
        if rename := self._rename():
            thread.await_write()
            raise rename
        for watch in self._own_watches():
            watch.refuse_look_alike(draft)
        for uploader in self._uploads.active:
            if uploader.was_never_writable and not is_offline:
                thread.drain()  # A push of this step is going to decide.
            if failure := uploader.objection_to_save(is_offline=is_offline):
                raise type(failure)(
                    f"step {draft.step} is saved locally, but a push to {uploader.url} failed: {failure}"
                )
        if missing := [pattern for pattern in unmatched if f"has {pattern}" not in flags]:
            raise UsageError(
                f"step {draft.step} is saved locally, but a remote's only={missing[0]!r} matches nothing in it, so "
                "nothing can be pushed there; name an entry of the state, such as 'model'"
            )

    def saved(self, draft: Draft) -> None:
        self._has_saved = True
        for watch in self._own_watches():
            watch.saved(draft)

    def conclude(self) -> None:
        if self._has_saved and self._is_leader:
            with suppress(CasckptError):  # A rename may have come during the last save. The steps are stored.
                self._views[0].refresh(packs=False, run=self._run)
            if rename := self._rename():
                raise rename
        for watch in self._own_watches():
            watch.conclude()

    def _rename(self) -> UsageError | None:
        """The refusal to go on under a name that a store has given up, as far as the last listings show."""
        for view in self._views if self._is_leader else ():
            for notice in notices(view, self._run, "to"):
                command = shlex.join(["casckpt", "mv", self._views[0].url, self._run, notice.other])
                return UsageError(
                    f"run {self._run!r} was renamed to {notice.other!r} in {view.url} while this job ran. Its saves "
                    f"since are stored under the old name: move them with `{command}`, and go on under the new one"
                )
        return None

    def _own_watches(self) -> Sequence[BestMetricWatch]:
        return self._watches if self._is_leader else ()

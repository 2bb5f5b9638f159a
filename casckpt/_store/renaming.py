"""Renames a run within one store. Each manifest is put again under the new name, and no chunk is copied."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from casckpt._base.clock import clock
from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, UsageError
from casckpt._format.log import Rows, SegmentName, seal_segment
from casckpt._format.names import new_writer_id
from casckpt._format.score import ScoreName
from casckpt._store.history import resolver
from casckpt._store.history.checkpoints import Checkpoint, Copy
from casckpt._store.history.history import History
from casckpt._store.history.parts import refuse_parts
from casckpt._store.history.tags import drop_spare_copies, hold
from casckpt._store.repo import log, objects, renames, side, summary
from casckpt._store.repo.leases import tell_watchers
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.writer import WriteSession, write

_MOST_ROUNDS = 12


def require_renamable(stores: Sequence[Repository], old: str, new: str) -> None:
    """Raises unless the run can take the new name in all these stores. Some may have got there already."""
    if old == new:
        raise UsageError(f"the run is already named {new!r}")
    authors: set[str] = set()
    for repo in stores:
        repo.refresh(packs=False)
        _require_no_other_rename(repo, old, new)
        _require_movable(repo, _confirmed_history(repo, old))
        authors |= _authors_under_either(repo, old, new)
    if not authors or (renames.notices(stores[0], old, "to") and not _authors_under_either(stores[0], old, new)):
        resolver.history_of(stores[0], "latest", old)  # It says why the run has no steps.
    for repo in stores:
        there = History(new).updated(repo)
        if (there.checkpoints or new in repo.headers) and authors.isdisjoint(_authors(there)):
            raise UsageError(
                f"{repo.url} already has another run named {new!r}; choose a free name, or remove that run"
            )


def has_namesake(remote: Repository, local: Repository, old: str, new: str) -> bool:
    """Whether the remote's run of the old name has nothing to do with the one in the local store."""
    local.refresh(packs=False)
    here, there = _authors_under_either(local, old, new), _authors(History(old).updated(remote))
    return bool(here and there) and here.isdisjoint(there)


def _confirmed_history(repo: Repository, run: str) -> History:
    """Lists the run, and reads its objects themselves: they are deleted for their copies, so no summary will do."""
    return resolver.confirmed([repo], partial(resolver.settled_history, repo, run))


def _authors_under_either(repo: Repository, old: str, new: str) -> set[str]:
    """Returns the authors of the run under its old name, or under the new one where the rename is done."""
    history = History(old).updated(repo)
    is_done = not history.checkpoints and any(each.other == new for each in renames.notices(repo, old, "to"))
    return _authors(History(new).updated(repo) if is_done else history)


def _authors(history: History) -> set[str]:
    """Returns all who saved steps of the run. Authors are random, so histories that share one are of the same run."""
    return {checkpoint.author for checkpoint in history.checkpoints}.union(*(head.seen for head in history.heads))


def _require_no_other_rename(repo: Repository, old: str, new: str) -> None:
    for notice in repo.listing.renames:
        pair = {notice.run, notice.other}
        if notice.direction == "from" and pair & {old, new} and (notice.other, notice.run) != (old, new):
            renames.require_writable_name(repo, notice.run)


def _require_movable(repo: Repository, history: History) -> None:
    """Raises if a record, mark or score cannot be read. It would be left behind, and its loss go unnoticed."""
    refuse_parts(history, "rename the run in its remote, and go on from there")
    metrics = {head.best.metric for head in history.heads if head.best}
    for checkpoint in history.checkpoints:
        step = f"step {checkpoint.step} of run {history.run!r}"
        if not checkpoint.record or checkpoint.damaged_marks or any(map(checkpoint.may_have_lost, metrics)):
            raise DamagedError(
                f"nothing is renamed, as the record, a tag or a score of {step} in {repo.url} is damaged; set that "
                "again, mend it with `casckpt verify --repair-from URL`, or `casckpt rm` the step"
            )


class Rename:
    """One rename in one store. Wherever it is cut off, one name has the whole run, and a second one finishes it.

    An object is deleted only after this very rename has put its successor. So of any renames that race, even in
    opposite directions, none deletes the last copy of a step, a score or a row of the log.
    """

    def __init__(self, repo: Repository, old: str, new: str) -> None:
        self._repo, self._old, self._new = repo, old, new
        self._arrived = History(new)
        self._successors: dict[frozenset[str], list[Copy]] = {}
        """The copies that it has put under the new name, by the paths of the original's manifests and marks."""
        self._copied: set[ScoreName | SegmentName] = set()

    def run(self) -> None:
        """Copies the run to the new name, switches readers over, and deletes the old objects until none is left."""
        repo, old, new = self._repo, self._old, self._new
        history = self._listed()
        # Steps that a job has left under the old name join a run that is whole without them.
        if history.checkpoints and (not History(new).updated(repo).checkpoints or renames.notices(repo, new)):
            renames.put_notice(repo, new, "from", old)
        else:
            renames.delete_notices(repo, new, "to")
        self._copy_what_is_new(history)  # If this fails, the old name is as it was.
        renames.put_notice(repo, old, "to", new)
        for _ in range(_MOST_ROUNDS):
            history = self._listed()
            if self._copy_what_is_new(history):
                continue
            repo.sync()
            renames.delete_notices(repo, new, "from")
            if not self._delete(history):
                drop_spare_copies(repo, History(new).updated(repo).irregular)
                side.drop_orphans(repo)
                tell_watchers(repo)
                return
        raise CasckptError(
            f"run {old!r} in {repo.url} keeps changing, so its rename has not ended; stop its job, and rename it again"
        )

    def _listed(self) -> History:
        """Lists both names, and then the packs. Returns what the old name has."""
        self._repo.refresh(packs=False, run=self._new)
        history = _confirmed_history(self._repo, self._old)
        self._repo.refresh(manifests=False)
        return history

    def _copy_what_is_new(self, history: History) -> bool:
        """Copies the steps, scores and segments that it has not copied yet. Returns whether there were any."""
        repo = self._repo
        owed = [checkpoint for checkpoint in history.checkpoints if not self._is_copied(checkpoint)]
        scores = [name for name in repo.listing.side.values() if isinstance(name, ScoreName) and name.is_finished]
        listed: list[ScoreName | SegmentName] = [*scores, *repo.listing.segments.values()]
        others = [name for name in listed if name.run == self._old and name not in self._copied]
        values = objects.read_all(repo, others)

        def work(writer: WriteSession) -> None:
            for checkpoint in owed:
                self._copy(checkpoint, writer)

        if owed:
            write(repo, work)
            summary.extend_summary(repo)
        for name, value in values.items():  # After the manifests, without which a score is an orphan.
            if value and isinstance(name, ScoreName):
                side.put_score(repo, name._replace(run=self._new), value)
            elif value:
                repo.retrying(partial(self._put_segment, value))
        self._copied.update(others)
        return bool(owed or others)

    def _put_segment(self, rows: Rows) -> None:
        name = SegmentName.of(self._new, rows, f"{new_writer_id(clock.time())}.0")
        self._repo.backend.put(name.path, [seal_segment(name, rows)])

    def _is_copied(self, checkpoint: Checkpoint) -> bool:
        """Whether its copies are listed, and none of their packs has a tombstone.

        A collector that put its tombstone earlier can miss both the manifest that comes and the one that goes.
        """
        copies = self._successors.get(_paths(checkpoint), [])
        return bool(copies) and all(copy.name.path in self._repo.manifests and copy.is_held() for copy in copies)

    def _copy(self, checkpoint: Checkpoint, writer: WriteSession) -> None:
        """Puts a checkpoint under the new name, unless it has just been rotated out or tagged."""
        try:
            copies = [self._commit(checkpoint, writer, variant) for variant in checkpoint.variants]
            self._successors[_paths(checkpoint)] = copies
        except (DamagedError, NotFoundError):
            listed = History.listed(self._repo, self._old).with_id(checkpoint.id)
            if listed and _paths(listed) == _paths(checkpoint):
                raise
        writer.lease.renew()

    def _commit(self, checkpoint: Checkpoint, writer: WriteSession, variant: list[Copy]) -> Copy:
        """Puts one variant of a checkpoint under the new name, with its tags."""
        repo, new = self._repo, self._new
        copy, body = hold(writer, Checkpoint(variant))
        record = repo.record(copy.name)
        parent = record.parent
        if parent and parent.run == self._old:
            parent = parent._replace(run=new)
        # Of twins the highest revision stays, and another rename may be about to delete the earlier ones.
        self._arrived = self._arrived.updated(repo)
        earlier = self._arrived.with_id(checkpoint.id)
        twins = [record, *filter(None, (each.record for each in (earlier.copies if earlier else ())))]
        revision = max(twin.revision for twin in twins) + 1
        renamed = replace(record, run=new, parent=parent, tags=checkpoint.tag_marks, revision=revision)
        return Copy(repo, writer.commit(renamed, body, recount=False))

    def _delete(self, history: History) -> bool:
        """Deletes what the last listing showed under the old name. Returns whether there was anything."""
        repo, old = self._repo, self._old
        has_objects = old in repo.headers or any(name.run == old for name in repo.listing.segments.values())
        if not has_objects and not history.checkpoints:
            return False
        repo.delete_header(old)  # It goes first: alone, it would say that the steps were lost.
        log.delete_log(repo, old)
        repo.delete_manifests(copy.name for copy in history.copies)
        return True


def _paths(checkpoint: Checkpoint) -> frozenset[str]:
    return frozenset([copy.name.path for copy in checkpoint.copies] + [mark.name.path for mark in checkpoint.marks])

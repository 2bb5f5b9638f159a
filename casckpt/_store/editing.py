"""`tag`, `rewind`, `mv` and `rm --all`: changes that are made by hand, in a run's own store and in its remotes."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TypeVar

from casckpt._backends.base import refuse_if_public
from casckpt._backends.urls import open_backend
from casckpt._base.errors import CasckptError, NotFoundError, UsageError, warn
from casckpt._store.copy.known_remotes import KnownRemote, note_remotes, noted_remotes
from casckpt._store.copy.notes import note_holdings
from casckpt._store.copy.sync import copy_checkpoints
from casckpt._store.gc.collector import Collector
from casckpt._store.gc.requested import remove, remove_run
from casckpt._store.history import resolver
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId
from casckpt._store.history.commit import Draft, Lineage
from casckpt._store.history.health import Diagnosis, accepted
from casckpt._store.history.history import History
from casckpt._store.history.resolver import Ref
from casckpt._store.history.tags import hold, next_mark, remove_tag, set_mark
from casckpt._store.renaming import Rename, has_namesake, require_renamable
from casckpt._store.repo.renames import notices, require_writable_name
from casckpt._store.repo.repo import Repository
from casckpt._store.reports.info import StepInfo, describe
from casckpt._store.results import Collected

T = TypeVar("T")

_OR_LOCALLY = "; or change this store alone with --local, and push it or start the run from this disk"


class RunEditor:
    """Makes one change to the run that `ref` or `run` names, also in its remotes unless `local`. Close it afterwards.

    A remote's failure is noted, and each change raises it at the point where it cannot go on without that remote.
    """

    def __init__(self, collector: Collector, ref: Ref, run: str | None, *, local: bool) -> None:
        self._collector = collector
        self._repo = repo = collector.repo
        self._as_given = (ref, run)
        self._is_local = local
        resolver.require_folder(repo)
        self._run, self._ref = resolver.split_ref(ref, resolver.run_name(run))
        if resolver.is_glob(self._run):
            self._run, self._ref = resolver.confirmed([repo], partial(resolver.run_and_ref, repo, ref, run))
        self._noted = [] if local else noted_remotes(repo, self._run)
        self._remotes: dict[Repository, KnownRemote] = {}
        """Those of the noted remotes that answered."""
        self._failures: list[CasckptError] = []
        for remote in self._noted:
            with self._noting_failure(remote.url):
                self._remotes[self._open(remote)] = remote

    def close(self) -> None:
        for remote in self._remotes:
            remote.close()

    def tag(self, tag: str, *, delete: bool) -> None:
        """Sets or deletes the tag in each store that answers, and then raises if a remote has failed."""
        change = self._repo.transact("Change a tag", partial(self._untag_here if delete else self._tag_here, tag))
        self._change_remotes("Change a tag", change)
        outcome = f"the tag is changed in {self._repo.url}, but not in every remote of run {self._run!r}"
        self._raise_failures(outcome, _OR_LOCALLY)

    def _tag_here(self, tag: str) -> Callable[[Repository], None]:
        """Tags the step in this store, and returns the function that does the same in a remote."""
        history = self._joint_history()
        checkpoint = self._step_to_tag(history)
        mark = next_mark(history, tag, present=True)
        set_mark(self._repo, self._fetch(checkpoint), tag, mark)

        def tag_remote(remote: Repository) -> None:
            if there := self._listed(remote).with_id(checkpoint.id):
                set_mark(remote, there, tag, mark)
            else:
                self._send(checkpoint, remote)

        return tag_remote

    def _untag_here(self, tag: str) -> Callable[[Repository], None]:
        """Deletes the tag in this store, and returns the function that does the same in a remote."""
        history = self._joint_history()
        checkpoint = self._step_to_tag(history)
        # After an earlier failure, only a remote may still have the tag.
        if checkpoint.id not in [each.tags[tag].id for each in self._histories() if tag in each.tags]:
            raise NotFoundError(f"step {checkpoint.step} of run {self._run!r} has no tag {tag!r}")
        mark = next_mark(history, tag, present=False)

        def untag(repo: Repository) -> None:
            remove_tag(repo, self._listed(repo), tag, mark=mark)

        untag(self._repo)
        return untag

    def _step_to_tag(self, joint: History) -> Checkpoint:
        """Resolves the ref in this store first: a remote may be ahead, and `latest` means what `ls` shows."""
        try:
            named = resolver.resolve(self._listed(self._repo), self._ref)
        except NotFoundError:
            return resolver.resolve(joint, self._ref)
        return joint.with_id(named.id) or named

    def rewind(self) -> StepInfo:
        """Makes the step the latest. Every remote has to answer first, as it may have later steps to leave behind."""
        outcome = f"run {self._run!r} is not rewound, as a start on an empty disk could undo that"
        self._raise_failures(outcome, _OR_LOCALLY)

        def choose() -> Checkpoint:
            return resolver.resolve_whole(self._joint_history(), self._ref, None)

        def rewind_here() -> tuple[Checkpoint, Checkpoint]:
            chosen = self._fetch(resolver.confirmed([self._repo, *self._remotes], choose))
            latest = _save_again(self._repo, self._joint_history(), chosen, accept=self._ref == "latest")
            remove(self._collector, {self._listed(self._repo): [chosen]})
            return chosen, self._here(latest, chosen.step)

        chosen, latest = self._repo.transact("Rewind a run", rewind_here)

        def rewind_remote(remote: Repository) -> None:
            self._send(latest, remote)
            history = self._listed(remote)
            # The earlier save stays where only a partial copy has come, which cannot replace it.
            if (earlier := history.with_id(chosen.id)) and earlier not in history.standing:
                remove(Collector(remote), {history: [earlier]})

        self._change_remotes("Rewind a run", rewind_remote)
        self._raise_failures(f"run {self._run!r} is rewound in {self._repo.url}, but not in every remote", _OR_LOCALLY)
        return describe(History(self._run).updated(self._repo), [latest], self._repo)[0]

    def rename(self, new: str) -> None:
        """Renames the run. Nothing changes if any store that answers has another run of the new name."""
        repo, old = self._repo, self._run
        for remote in [remote for remote in self._remotes if has_namesake(remote, repo, old, new)]:
            warn(f"{remote.url} has another run named {old!r}, which keeps its name")
            self._noted.remove(self._remotes.pop(remote))
        require_renamable([repo, *self._remotes], old, new)
        # A second try keeps the new name's note, unless another user left it unsigned and this one can sign it.
        is_first_try = not History(new).updated(repo).checkpoints
        if is_first_try or (self._remotes and not all(remote.is_trusted for remote in noted_remotes(repo, new))):
            note_remotes(repo, new, self._noted)

        def rename_in(store: Repository) -> None:
            Rename(store, old, new).run()

        repo.transact("Rename a run", partial(rename_in, repo))
        self._change_remotes("Rename a run", rename_in)
        for remote in self._remotes:
            note_holdings(repo, remote, new)
        outcome = f"run {old!r} is now {new!r} in {repo.url}, but not in every remote"
        self._raise_failures(outcome, ", or give `casckpt mv` that remote as its store")

    def steps_to_remove(self) -> dict[str, list[int]]:
        """Returns, by each store's URL, the steps that `remove_run` would take."""
        self._require_all_remotes()
        histories = zip([self._repo, *self._remotes], self._histories(), strict=True)
        return {repo.url: [checkpoint.step for checkpoint in history.checkpoints] for repo, history in histories}

    def remove_run(self) -> Collected:
        """Removes the run, from the remotes first: while one of them has a step, the next start would resume."""
        repo, run = self._repo, self._run
        self._require_all_remotes()
        self._remotes = {remote: known for remote, known in self._remotes.items() if self._has_run(remote)}
        done = self._change_remotes("Remove a run", lambda remote: remove_run(Collector(remote), run))
        self._raise_failures(f"run {run!r} is not removed from {repo.url}, as a remote still has it")
        if not done or self._has_run(repo):
            done.append(repo.transact("Remove a run", partial(remove_run, self._collector, run)))
        note_remotes(repo, run, [])  # The next run of this name must not inherit them.
        steps = {info.ref: info for each in done for info in each.removed}
        removed = done[0].removed if len(done) == 1 else tuple(sorted(steps.values(), key=lambda info: info.step))
        return Collected(removed, sum(each.freed_size for each in done), any(each.waiting for each in done))

    def _require_all_remotes(self) -> None:
        if not self._is_local and not self._noted:
            raise UsageError(
                f"nothing is removed, as {self._repo.url} knows of no remote of run {self._run!r}; remove the run from "
                f"each of its stores with `casckpt rm URL --run {shlex.quote(self._run)} --all`, without --everywhere"
            )
        self._raise_failures("nothing is removed, as a remote did not answer", ", or remove from each store by itself")

    def _has_run(self, repo: Repository) -> bool:
        return bool(self._listed(repo).checkpoints or self._run in repo.headers or notices(repo, self._run))

    def _open(self, remote: KnownRemote) -> Repository:
        """Opens a remote, and lists the run there."""
        if not remote.is_trusted:
            raise UsageError("it is not contacted, as the note that names it is not signed with this user's key")
        with closing(Repository(open_backend(remote.url), self._repo.threads, meter=self._repo.meter)) as repo:
            resolver.require_folder(repo)
            self._listed(repo)
            if repo.backend.folder:  # It may be the mount point of a drive that is not there.
                resolver.require_store(repo)
            return repo

    def _listed(self, repo: Repository) -> History:
        return resolver.settled_history(repo, self._run)

    def _histories(self) -> list[History]:
        """Returns the run in this store, and in each remote as last listed."""
        return [self._listed(self._repo), *map(History(self._run).updated, self._remotes)]

    def _joint_history(self) -> History:
        """Returns the run across all the stores. It raises if the run has no steps, or was renamed."""
        copies = [copy for history in self._histories() for copy in history.copies]
        for repo in (self._repo, *self._remotes):
            require_writable_name(repo, self._run)
        if copies:
            return History.of(self._run, copies)
        return resolver.history_of(self._repo, *self._as_given, reading=False)[0]

    def _fetch(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns the step in this store, after pulling it if a remote has a better copy, or the only one."""
        if checkpoint.copies[0].repo is not self._repo:
            copy_checkpoints([checkpoint], self._repo, pulling=True)
        return self._here(checkpoint.id, checkpoint.step)

    def _here(self, wanted: CheckpointId, step: int) -> Checkpoint:
        if not (here := self._listed(self._repo).with_id(wanted)):
            raise NotFoundError(f"step {step} has just been removed from {self._repo.url}")
        return here

    def _send(self, checkpoint: Checkpoint, remote: Repository) -> None:
        """Pushes the step as the run would, with that remote's `only` and `precision`."""
        here = self._here(checkpoint.id, checkpoint.step)
        if not self._remotes[remote].public:
            remote.retrying(partial(refuse_if_public, remote.backend))
        remote.refresh(packs=False)
        copy_checkpoints([here], remote, self._remotes[remote].reduction)

    def _change_remotes(self, message: str, change: Callable[[Repository], T]) -> list[T]:
        """Makes the change in each remote, and returns the results of those that did not fail."""
        results = []
        for remote in self._remotes:
            with self._noting_failure(remote.url), closing(remote):
                results.append(remote.transact(message, partial(change, remote)))
                note_holdings(self._repo, remote, self._run)
        return results

    @contextmanager
    def _noting_failure(self, url: str) -> Iterator[None]:
        try:
            yield
        except CasckptError as error:
            self._failures.append(type(error)(f"{url}: {error}"))

    def _raise_failures(self, outcome: str, other_way: str = "") -> None:
        if self._failures:
            failures = "; ".join(map(str, self._failures))
            raise type(self._failures[0])(f"{outcome}: {failures}. Try again once that is mended{other_way}")


def _save_again(repo: Repository, history: History, chosen: Checkpoint, *, accept: bool) -> CheckpointId:
    """Commits a stored step once more, as the latest, which abandons every step that does not lead to it.

    With `accept`, it is no longer suspect, and the flaws of its tensors count as usual from now on.
    """
    if chosen.in_parts:
        raise UsageError(f"step {chosen.step} is spread over several nodes, and {repo.url} is one; rewind the remote")
    copy, contents = chosen.open()
    record = repo.record(copy.name)
    draft = Draft(
        chosen.step,
        contents,
        tags=[tag for tag, tagged in history.tags.items() if tagged.id == chosen.id],
        precision=record.precision,
        ranks=record.ranks,
        suspect=record.suspect if record.incomplete and not accept else None,
        verdict=accepted(contents) if accept and record.suspect else Diagnosis(record.suspect, record.usual_flaws),
        keep=record.keep,
        trainer_best=record.trainer_best,
        commit=record.commit,
    )
    Lineage(history, record).commit(repo, draft, lambda writer: hold(writer, chosen)[1])
    return draft.id

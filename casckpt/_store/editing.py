"""`tag`, `rewind`, `mv` and `rm --all`: changes that are made by hand, in a run's own store and in its remotes."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from casckpt._backends.base import refuse_if_public
from casckpt._backends.urls import open_backend
from casckpt._base.errors import CasckptError, NotFoundError, UsageError, warn
from casckpt._store.copy.known_remotes import KnownRemote, note_remotes, noted_remotes
from casckpt._store.copy.notes import note_holdings
from casckpt._store.copy.sync import copy_checkpoints
from casckpt._store.gc.collector import Collector
from casckpt._store.gc.requested import remove, remove_run
from casckpt._store.history import resolver
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.commit import rewind
from casckpt._store.history.history import History
from casckpt._store.history.resolver import Ref
from casckpt._store.history.tags import next_mark, remove_tag, set_mark
from casckpt._store.renaming import Rename, has_namesake, require_renamable
from casckpt._store.repo.renames import notices, require_writable_name
from casckpt._store.repo.repo import Repository
from casckpt._store.results import Collected

_OR_LOCALLY = "; or change this store alone with --local, and `casckpt push` it or start the run from this disk"


class RunEditor:
    """Makes one change to the run that `ref` or `run` names. Close it afterwards."""

    def __init__(self, collector: Collector, ref: Ref, run: str | None, *, local: bool) -> None:
        self._collector, self._repo, self._given = collector, collector.repo, (ref, run)
        resolver.require_folder(self._repo)
        self._run, self._ref = resolver.run_and_ref(self._repo, ref, run)
        self._remotes: dict[Repository, KnownRemote] = {}
        """Those that answered."""
        self._failures: list[CasckptError] = []
        self._noted = [] if local else noted_remotes(self._repo, self._run)
        for remote in self._noted:
            with self._noting_failure(remote.url):
                self._remotes[self._open(remote)] = remote

    def close(self) -> None:
        for view in self._remotes:
            view.close()

    def tag(self, tag: str, *, delete: bool) -> None:
        """A remote that fails keeps the tag from neither this store nor the other remotes."""

        def work() -> Callable[[Repository], None]:
            history = self._history()
            try:  # A remote may be ahead, and `latest` means what `ls` shows.
                named = resolver.resolve(self._listed(self._repo), self._ref)
            except NotFoundError:
                named = resolver.resolve(history, self._ref)
            checkpoint = history.with_id(named.id) or named
            # After a failure only a remote may have it still.
            if delete and named.id not in [each.tags[tag].id for each in self._each() if tag in each.tags]:
                raise NotFoundError(f"step {named.step} of run {self._run!r} has no tag {tag!r}")
            mark = next_mark(history, tag, present=not delete)
            if delete:
                remove_tag(self._repo, self._listed(self._repo), tag, mark=mark)
                return lambda view: remove_tag(view, self._listed(view), tag, mark=mark)
            set_mark(self._repo, self._fetch(checkpoint), tag, mark)

            def tag_remote(view: Repository) -> None:
                if there := self._listed(view).with_id(checkpoint.id):
                    set_mark(view, there, tag, mark)
                else:
                    self._send(checkpoint, view)

            return tag_remote

        self._change_remotes("Change a tag", self._repo.transact("Change a tag", work))
        outcome = f"the tag is changed in {self._repo.url}, but not in every remote of run {self._run!r}"
        self._raise_failures(outcome, _OR_LOCALLY)

    def rewind(self) -> Checkpoint:
        """Returns the new latest. Every remote has to answer first, as it may have later steps to leave behind."""
        outcome = f"run {self._run!r} is not rewound, as a start on an empty disk could undo that"
        self._raise_failures(outcome, _OR_LOCALLY)

        def work() -> tuple[Checkpoint, Checkpoint]:
            chosen = self._fetch(resolver.resolve_whole(self._history(), self._ref, None))
            latest = rewind(self._repo, self._history(), chosen, accept=self._ref == "latest").last
            assert latest
            remove(self._collector, {self._listed(self._repo): [chosen]})
            return chosen, resolver.resolve(self._listed(self._repo), f"{latest.step}@{latest.author}")

        chosen, latest = self._repo.transact("Rewind a run", work)

        def rewind_remote(view: Repository) -> None:
            self._send(latest, view)
            history = self._listed(view)
            # A partial copy takes the place of no whole one.
            if (before := history.with_id(chosen.id)) and before not in history.standing:
                remove(Collector(view), {history: [before]})

        self._change_remotes("Rewind a run", rewind_remote)
        self._raise_failures(f"run {self._run!r} is rewound in {self._repo.url}, but not in every remote", _OR_LOCALLY)
        return latest

    def rename(self, new: str) -> None:
        """Nothing changes if any store that answers has another run of that name."""
        old = self._run
        # The note outlives its run, and another may have been pulled in under that name.
        for view in [view for view in self._remotes if has_namesake(view, self._repo, old, new)]:
            warn(f"{view.url} has another run named {old!r}, which keeps its name")
            self._noted.remove(self._remotes.pop(view))
            view.close()
        require_renamable([self._repo, *self._remotes], old, new)
        is_first_try = not History(new).updated(self._repo).checkpoints
        if self._repo.backend.folder and (is_first_try or self._restores_trust(new)):
            note_remotes(self._repo, new, self._noted)

        def rename_in(repo: Repository) -> None:
            Rename(repo, old, new).run()

        self._repo.transact("Rename a run", partial(rename_in, self._repo))
        self._change_remotes("Rename a run", rename_in)
        for view in self._remotes:
            note_holdings(self._repo, view, new)
        outcome = f"run {old!r} is now {new!r} in {self._repo.url}, but not in every remote"
        self._raise_failures(outcome, ", or give `casckpt mv` that remote as its store")

    def _restores_trust(self, new: str) -> bool:
        """Whether another user has left the new name an unsigned note, for which this one has the original."""
        is_unsigned = not all(remote.is_trusted for remote in noted_remotes(self._repo, new))
        return is_unsigned and bool(self._remotes)

    def holdings(self) -> dict[str, History]:
        """The run in this store and in each remote, by URL. They all have to answer."""
        self._require_all_remotes()
        return {repo.url: history for repo, history in zip([self._repo, *self._remotes], self._each(), strict=True)}

    def remove_everywhere(self) -> Collected:
        """The remotes go first: while one has a step, the next start would resume from it."""
        self._require_all_remotes()
        if not self._noted:
            warn(f"{self._repo.url} knows of no remote of run {self._run!r}; remove the run from any by its URL")
        done: list[Collected] = []
        self._listed(self._repo)
        having = [repo for repo in (*self._remotes, self._repo) if self._has_run(repo)]

        def remove_from(view: Repository) -> None:
            if view in having:
                done.append(remove_run(Collector(view), self._run))

        self._change_remotes("Remove a run", remove_from)
        self._raise_failures(f"run {self._run!r} is not removed from {self._repo.url}, as a remote still has it")
        if self._repo in having or not having:
            done.append(self._repo.transact("Remove a run", partial(remove_run, self._collector, self._run)))
        steps = {info.ref: info for each in done for info in each.removed}
        return Collected(
            tuple(sorted(steps.values(), key=lambda info: info.step)),
            sum(each.freed_size for each in done),
            any(each.waiting for each in done),
        )

    def _require_all_remotes(self) -> None:
        self._raise_failures("nothing is removed, as a remote did not answer", ", or remove from each store by itself")

    def _has_run(self, repo: Repository) -> bool:
        return bool(
            History(self._run).updated(repo).checkpoints or self._run in repo.headers or notices(repo, self._run)
        )

    def _open(self, remote: KnownRemote) -> Repository:
        if not remote.is_trusted:
            raise UsageError("it is not contacted, as the note that names it is not signed with this user's key")
        with closing(Repository(open_backend(remote.url), self._repo.threads, meter=self._repo.meter)) as view:
            resolver.require_folder(view)
            self._listed(view)
            if view.backend.folder:  # It may be the mount point of a drive that is not there.
                resolver.require_store(view)
            return view

    def _listed(self, repo: Repository) -> History:
        return resolver.settled_history(repo, self._run)

    def _each(self) -> list[History]:
        """The run in this store, and in each remote as last listed."""
        return [self._listed(self._repo), *map(History(self._run).updated, self._remotes)]

    def _history(self) -> History:
        """Across all the stores."""
        copies = [copy for history in self._each() for copy in history.copies]
        for repo in (self._repo, *self._remotes):
            require_writable_name(repo, self._run)
        if copies:
            return History.of(self._run, copies)
        return resolver.history_of(self._repo, *self._given, reading=False)[0]

    def _fetch(self, checkpoint: Checkpoint) -> Checkpoint:
        """The step in this store, to which it is copied if a remote has it and this store has it not, or reduced."""
        if checkpoint.copies[0].repo is not self._repo:
            copy_checkpoints([checkpoint], self._repo, pulling=True)
        return self._here(checkpoint)

    def _here(self, checkpoint: Checkpoint) -> Checkpoint:
        if not (here := self._listed(self._repo).with_id(checkpoint.id)):
            raise NotFoundError(f"step {checkpoint.step} has just been removed from {self._repo.url}")
        return here

    def _send(self, checkpoint: Checkpoint, view: Repository) -> None:
        remote, here = self._remotes[view], self._here(checkpoint)
        if not remote.public:
            view.retrying(partial(refuse_if_public, view.backend))
        view.refresh(packs=False)
        copy_checkpoints([here], view, remote.reduction)

    def _change_remotes(self, message: str, change: Callable[[Repository], None]) -> None:
        for view in self._remotes:
            with self._noting_failure(view.url):
                view.transact(message, partial(change, view))
                note_holdings(self._repo, view, self._run)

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

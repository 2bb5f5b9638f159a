"""`Store`: what the command line does, as methods."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from casckpt._backends.urls import open_backend
from casckpt._base.cpus import thread_count
from casckpt._base.errors import CasckptError, NotFoundError, UsageError
from casckpt._base.units import parse_count, parse_size
from casckpt._format.contents import Contents
from casckpt._format.selection import Patterns, Selection
from casckpt._store import loading, lookup, upkeep
from casckpt._store.collector import Collector
from casckpt._store.encoding import Bases, store_blobs
from casckpt._store.history import Checkpoint, Copy, History, Ref, clean_tags, settled_copies
from casckpt._store.holdings import note_holdings
from casckpt._store.info import StepInfo, describe
from casckpt._store.lineage import Lineage, clean_metrics
from casckpt._store.reader import Reader
from casckpt._store.repo import Meter, Progress, Repo, create_folder
from casckpt._store.retention import Keep, best_rule, checked_keep
from casckpt._store.revisions import add_tag, remove_tag
from casckpt._store.sync import copy_checkpoints, learn_packs
from casckpt._store.upkeep import Collected
from casckpt._store.verify import Damage, find_damage, mend
from casckpt._store.writer import Writer, write

# These, and numpy with them, are imported by the methods that need them, so that `ls` starts quickly.
if TYPE_CHECKING:
    from casckpt._files.export import Exported
    from casckpt._store.diffing import Difference
    from casckpt._store.estimating import Estimate
    from casckpt._store.listing import Shown, Usage

T = TypeVar("T")
Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Copied:
    steps: tuple[StepInfo, ...]
    """Those that the other side lacked."""
    sent_size: int


@dataclass(frozen=True)
class Verified:
    checked: int
    """How many steps."""
    damaged: tuple[Damage, ...]
    repaired: tuple[Damage, ...]


class Store:
    """A store in a folder or at a URL. Use one from one thread at a time.

    Where a method takes `run`, None means "main", or, for reading, the store's only run; `ls`, `push`, `pull`
    and `verify` then cover all runs. `progress(done, total)` is called with plain bytes.
    """

    def __init__(self, path_or_url: Location, *, threads: int | None = None, progress: Progress | None = None) -> None:
        self._repo = Repo(open_backend(path_or_url), thread_count(threads), meter=Meter(progress))
        self._collector = Collector(self._repo)

    def runs(self) -> list[str]:
        return list(lookup.histories(self._repo, None))

    def ls(self, *, run: str | None = None) -> list[StepInfo]:
        """Each run's steps, oldest save first."""
        histories = lookup.histories(self._repo, run).values()
        return [info for history in histories for info in describe(history, history.checkpoints, self._repo)]

    def info(self, ref: Ref = "latest", *, run: str | None = None) -> StepInfo:
        return loading.full_info(*lookup.find(self._repo, ref, run), self._repo)

    def show(self, ref: Ref = "latest", *, run: str | None = None) -> "Shown":
        """A step's `info`, with its tensors and files."""
        from casckpt._store.listing import shown

        history, checkpoint = lookup.find(self._repo, ref, run)
        return shown(loading.full_info(history, checkpoint, self._repo), checkpoint.open()[1])

    def du(self, *, run: str | None = None) -> "Usage":
        """What each step needs, and what removing it alone would free."""
        from casckpt._store.listing import Usage, step_usages

        everything, ledger = lookup.histories(self._repo, None), self._collector.ledger
        runs = everything if run is None else lookup.histories(self._repo, run)
        ledger.survey()
        steps = step_usages(self._repo, ledger, everything.values(), runs)
        return Usage(steps, upkeep.stored_size(self._repo), sum(info.plain_size for info in self.ls()))

    def diff(self, a: Ref, b: Ref, *, run: str | None = None) -> "Difference":
        """How each tensor and file changed from `a` to `b`. Unchanged chunks are not read."""
        from casckpt._store.diffing import difference

        (first, old), (second, new) = (lookup.find(self._repo, ref, run)[1].open() for ref in (a, b))
        return difference(old, new, (Reader(*first), Reader(*second)))

    @staticmethod
    def estimate(
        *paths: Location, exclude: str | Iterable[str] = (), progress: Progress | None = None
    ) -> list["Estimate"]:
        """What saving these files or folders in turn, as steps of a new store, would add. Writes nothing."""
        from casckpt._store.estimating import estimate

        return estimate(paths, exclude, thread_count(None), progress)

    def load(self, ref: Ref = "latest", *, only: Patterns | None = None, run: str | None = None) -> Any:
        """The saved tree in built-in containers."""
        selection = None if only is None else Selection(only)
        history, ref = lookup.history_of(self._repo, ref, run, reading=True)
        return loading.load(loading.resolve_holding(history, ref, selection), selection)

    def save(
        self,
        path: Location,
        step: int,
        *,
        metrics: Mapping[str, float] | None = None,
        tags: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        best: str | None = None,
        best_mode: str = "min",
        run: str | None = None,
    ) -> StepInfo:
        """Stores a file or folder as a step above the latest. From it on, the ref "best" goes by `best`."""
        from casckpt._files import scan

        repo, run = self._repo, lookup.run_name(run)
        step, metrics, tags = parse_count(step, "the step", least=0), clean_metrics(metrics), clean_tags(tags)
        rule = None if best is None else best_rule(Keep(best=best, best_mode=best_mode))
        scanned = scan(path, exclude=exclude, skip=[repo.url] if repo.backend.is_folder else [])
        if not scanned.files:
            raise UsageError(f"{os.fspath(path)!r} has no files to save")
        contents = Contents(files=scanned.files)
        create_folder(repo)
        history = History.of(run, settled_copies(repo, run))
        lineage = Lineage.without_resume(history, step, rule, "save a later step, remove that one, or use another run")
        record = replace(lineage.record(step, metrics, tags, history), plain_size=contents.plain_size)
        bases = Bases(keeps_everything=True)
        # In the cloud a base would have to come down for a delta to go up.
        if repo.backend.is_folder:
            bases.follow_last(history)

        def work(writer: Writer) -> Copy:
            learn_packs(repo, repo.list_manifests(), record)
            store_blobs(writer, contents, bases)
            scanned.check_unchanged()
            return Copy(repo, writer.commit(record, contents))

        saved = Checkpoint([repo.transact(f"Save step {step}", lambda: write(repo, work))])
        return describe(History(run, [*history.checkpoints, saved]), [saved], repo)[0]

    def restore(self, ref: Ref, out: Location, *, overwrite: bool = False, run: str | None = None) -> None:
        """Writes a step's files into the folder `out`, byte for byte."""
        loading.restore_files(lookup.find(self._repo, ref, run)[1], out, overwrite)

    def export(
        self,
        ref: Ref,
        out: Location,
        *,
        only: Patterns | None = None,
        dtype: object = None,
        max_shard_size: int | str = "5 GB",
        overwrite: bool = False,
        run: str | None = None,
    ) -> "Exported":
        """Writes a step's tensors as safetensors, with config and tokenizer files, to a folder or URL."""
        from casckpt._files.export import export

        selection = None if only is None else Selection(only)
        shard_size = parse_size(max_shard_size, "max_shard_size")
        backend = open_backend(out)
        target = backend.url if backend.is_folder else backend
        return loading.read_any_copy(
            loading.resolve_holding(*lookup.history_of(self._repo, ref, run, reading=True), selection),
            partial(export, out=target, only=only, dtype=dtype, shard_size=shard_size, overwrite=overwrite),
        )

    def tag(self, ref: Ref, name: str, *, delete: bool = False, run: str | None = None) -> None:
        """Names a step, which keeps it from rotation. A tag that is in use moves."""
        (tag,) = clean_tags([name])

        def work() -> None:
            history, checkpoint = lookup.find(self._repo, ref, run, reading=False)
            if not delete:
                add_tag(self._repo, history, checkpoint, tag)
            elif history.tags.get(tag) is checkpoint:
                remove_tag(self._repo, history, tag)
            else:
                raise NotFoundError(f"step {checkpoint.step} of run {history.run!r} has no tag {tag!r}")

        self._transact("Change a tag", work)

    def rm(self, *refs: Ref, run: str | None = None) -> Collected:
        """Removes steps, tagged or not, and frees their space. If a ref is unknown, none is removed."""

        def work() -> Collected:
            selected = lookup.select(self._repo, refs, run, reading=False) if refs else {}
            return upkeep.remove_steps(self._collector, selected)

        return self._transact("Remove steps", work)

    def gc(
        self,
        keep: Keep | None = None,
        *,
        dry_run: bool = False,
        squash_history: bool = False,
        run: str | None = None,
    ) -> Collected:
        """Applies `keep` to one run, and frees what no step of any run needs. With no rule, no step goes.

        `squash_history` also drops a Hub repo's whole git history.
        """
        repo = self._repo
        checked_keep(keep)
        if squash_history and not repo.backend.push_interval:
            repo.backend.squash_history()  # Without commits it refuses: better before any step goes.

        collected = self._transact(
            "Collect garbage", lambda: upkeep.collect_garbage(self._collector, keep, run, dry_run)
        )
        if squash_history and not dry_run:
            repo.retrying(repo.backend.squash_history)
        return collected

    def push(self, url: Location, *refs: Ref, run: str | None = None) -> Copied:
        """Copies the steps named, or else all, to another store. Nothing there is removed."""
        other = self._other(url)
        selected = lookup.select(self._repo, refs, run, reading=True)
        other._repo.retrying(other._repo.backend.create)
        return other._receive(selected, self._repo, pulling=False)

    def pull(self, url: Location, *refs: Ref, run: str | None = None) -> Copied:
        """Copies the steps named, or else all, from another store."""
        other = self._other(url)
        selected = lookup.select(other._repo, refs, run, reading=True)
        create_folder(self._repo)
        return self._receive(selected, other._repo, pulling=True)

    def verify(self, *, repair_from: Location | None = None, run: str | None = None) -> Verified:
        """Decodes everything that the steps need. With `repair_from`, fetches what is damaged from there."""
        repo = self._repo
        repo.index.damaged.clear()
        histories = lookup.histories(self._repo, run)
        found = find_damage(repo, histories.values())
        lost = [
            Damage(name, None, "it has had steps, but none is left")
            for name, h in histories.items()
            if not h.checkpoints
        ]
        checked = sum(len(history.checkpoints) for history in histories.values())
        if repair_from is None or not (found or lost):
            return Verified(checked, (*lost, *found.values()), ())
        source = self._other(repair_from)
        theirs = lookup.histories(source._repo, None)

        def work() -> None:
            for checkpoint in found:
                mend(repo, checkpoint.copies, source._repo)
            for damage in (damage for damage in lost if damage.run in theirs):
                copy_checkpoints(theirs[damage.run].checkpoints, repo, pulling=True)
            upkeep.collect_if_readable(self._collector)

        repo.transact("Repair steps", work)
        after = self.verify(run=run)
        still = {(damage.run, damage.step) for damage in after.damaged}
        return replace(after, repaired=tuple(d for d in (*lost, *found.values()) if (d.run, d.step) not in still))

    def _other(self, url: Location) -> "Store":
        other = Store(url, threads=self._repo.threads)
        other._repo.meter = self._repo.meter
        if other._repo.url == self._repo.url:
            raise UsageError(f"{other._repo.url} is the store itself; name another folder or URL")
        return other

    def _receive(self, selected: dict[History, list[Checkpoint]], source: Repo, pulling: bool) -> Copied:
        repo = self._repo

        def work() -> Copied:
            steps: list[StepInfo] = []
            sent = 0
            for history, checkpoints in selected.items():
                copied, added = copy_checkpoints(checkpoints, repo, pulling=pulling)
                steps, sent = steps + describe(history, copied, source), sent + added
            return Copied(tuple(steps), sent)

        try:
            result = repo.transact("Add steps", work)
        except BaseException:
            with suppress(CasckptError):  # The first error is the one to report.
                repo.backend.keep_uploads()
            raise
        local, remote = (repo, source) if pulling else (source, repo)
        held = remote.list_manifests()
        for history in selected:
            note_holdings(local, remote.url, history.run, held)
        return result

    def _transact(self, message: str, work: Callable[[], T]) -> T:
        lookup.require_folder(self._repo)
        return self._repo.transact(message, work)

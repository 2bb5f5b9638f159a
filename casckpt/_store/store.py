"""`Store`: what the command line does, as methods."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from casckpt._backends.urls import open_backend
from casckpt._base.cpus import thread_count
from casckpt._base.errors import DamagedError, NotFoundError, UsageError
from casckpt._base.units import parse_count, parse_size
from casckpt._format.contents import Contents
from casckpt._format.names import clean_run_name, header_name
from casckpt._format.selection import Patterns, Selection
from casckpt._store import loading
from casckpt._store.collector import THOROUGH_WASTE, Collector
from casckpt._store.encoding import Bases, store_blobs
from casckpt._store.history import Checkpoint, Copy, History, Ref, clean_tags, settled_copies, split_ref
from casckpt._store.holdings import note_holdings
from casckpt._store.info import StepInfo, describe
from casckpt._store.lineage import Lineage, clean_metrics
from casckpt._store.reader import Reader
from casckpt._store.repo import Meter, Progress, Repo, create_folder
from casckpt._store.retention import Keep, best_rule, checked_keep, size_cap
from casckpt._store.revisions import add_tag, drop_spare_copies, remove_tag
from casckpt._store.rotation import remove, surplus
from casckpt._store.sync import copy_checkpoints, learn_packs
from casckpt._store.verify import Damage, find_damage, mend
from casckpt._store.writer import Writer, write

# These, and numpy with them, are imported by the methods that need them, so that `ls` starts quickly.
if TYPE_CHECKING:
    from casckpt._files.exporting import Exported
    from casckpt._store.diffing import Difference
    from casckpt._store.estimating import Estimate
    from casckpt._store.listing import Shown, Usage

T = TypeVar("T")
Location = str | os.PathLike[str]

_GC_PATIENCE = 2.0


@dataclass(frozen=True)
class Collected:
    removed: tuple[StepInfo, ...]
    freed_size: int
    waiting: bool
    """More can be freed once other writers have finished."""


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
        return list(self._histories(None))

    def ls(self, *, run: str | None = None) -> list[StepInfo]:
        """Each run's steps, oldest save first."""
        histories = self._histories(run).values()
        return [info for history in histories for info in describe(history, history.checkpoints, self._repo)]

    def info(self, ref: Ref = "latest", *, run: str | None = None) -> StepInfo:
        return loading.full_info(*self._find(ref, run), self._repo)

    def show(self, ref: Ref = "latest", *, run: str | None = None) -> "Shown":
        """A step's `info`, with its tensors and files."""
        from casckpt._store.listing import shown

        history, checkpoint = self._find(ref, run)
        return shown(loading.full_info(history, checkpoint, self._repo), checkpoint.open()[1])

    def du(self, *, run: str | None = None) -> "Usage":
        """What each step needs, and what removing it alone would free."""
        from casckpt._store.listing import Usage, step_usages

        everything, ledger = self._histories(None), self._collector.ledger
        runs = everything if run is None else self._histories(run)
        ledger.survey()
        steps = step_usages(self._repo, ledger, everything.values(), runs)
        return Usage(steps, self._size(), sum(info.plain_size for info in self.ls()))

    def diff(self, a: Ref, b: Ref, *, run: str | None = None) -> "Difference":
        """How each tensor and file changed from `a` to `b`. Unchanged chunks are not read."""
        from casckpt._store.diffing import difference

        (first, old), (second, new) = (self._find(ref, run)[1].open() for ref in (a, b))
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
        history, ref = self._history_of(ref, run, reading=True)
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

        repo, run = self._repo, _run_name(run)
        step, metrics, tags = parse_count(step, "the step", least=0), clean_metrics(metrics), clean_tags(tags)
        rule = None if best is None else best_rule(Keep(best=best, best_mode=best_mode))
        scanned = scan(path, exclude=exclude, skip=repo.url if repo.backend.is_folder else None)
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
        loading.restore_files(self._find(ref, run)[1], out, overwrite)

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
        from casckpt._files.exporting import export

        selection = None if only is None else Selection(only)
        shard_size = parse_size(max_shard_size, "max_shard_size")
        backend = open_backend(out)
        target = backend.url if backend.is_folder else backend
        return loading.read_any_copy(
            loading.resolve_holding(*self._history_of(ref, run, reading=True), selection),
            partial(export, out=target, only=only, dtype=dtype, shard_size=shard_size, overwrite=overwrite),
        )

    def tag(self, ref: Ref, name: str, *, delete: bool = False, run: str | None = None) -> None:
        """Names a step, which keeps it from rotation. A tag that is in use moves."""
        (tag,) = clean_tags([name])

        def work() -> None:
            history, checkpoint = self._find(ref, run, reading=False)
            if not delete:
                add_tag(self._repo, history, checkpoint, tag)
            elif history.tags.get(tag) is checkpoint:
                remove_tag(self._repo, history, tag)
            else:
                raise NotFoundError(f"step {checkpoint.step} of run {history.run!r} has no tag {tag!r}")

        self._transact("Change a tag", work)

    def rm(self, *refs: Ref, run: str | None = None) -> Collected:
        """Removes steps, tagged or not, and frees their space. If a ref is unknown, none is removed."""
        repo = self._repo

        def work() -> Collected:
            selected = self._select(refs, run, reading=False) if refs else {}
            before, removed = self._size(), []
            for history, going in selected.items():
                removed += describe(history, going, repo)
                for tag in (tag for tag, checkpoint in history.tags.items() if checkpoint in going):
                    remove_tag(repo, history, tag, leaving=going)
                # The header goes first: alone, it would say that the steps were lost.
                if len(going) == len(history.checkpoints):
                    repo.delete([header_name(history.run)])
                repo.delete([copy.name.path for checkpoint in going for copy in checkpoint.copies])
            self._collector.ledger.survey()
            if not self._collector.ledger.unreadable:
                self._collector.collect(THOROUGH_WASTE, patience=_GC_PATIENCE)
            return Collected(tuple(removed), max(0, before - self._size()), self._collector.is_waiting)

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
        repo, collector = self._repo, self._collector
        checked_keep(keep)
        if squash_history and not repo.backend.push_interval:
            repo.backend.squash_history()  # Without commits it refuses: better before any step goes.

        def work() -> Collected:
            histories, before = self._histories(None), self._size()
            collector.ledger.survey()
            collector.require_readable_manifests()
            history = self._history_of("latest", run, reading=False)[0] if keep else None
            going = surplus(collector, history, keep) if history else []
            removed = tuple(describe(history, going, repo)) if history else ()
            if dry_run:
                freed = self._would_free(going)
            else:
                remove(repo, going)
                for checkpoint in (c for other in histories.values() for c in other.checkpoints if c.copies[1:]):
                    drop_spare_copies(repo, checkpoint)
                cap = size_cap(keep) if len(histories) == 1 else None
                collector.collect(THOROUGH_WASTE, cap, _GC_PATIENCE)
                freed = max(0, before - self._size())
            return Collected(removed, freed, collector.is_waiting)

        collected = self._transact("Collect garbage", work)
        if squash_history and not dry_run:
            repo.retrying(repo.backend.squash_history)
        return collected

    def push(self, url: Location, *refs: Ref, run: str | None = None) -> Copied:
        """Copies the steps named, or else all, to another store. Nothing there is removed."""
        other = self._other(url)
        selected = self._select(refs, run, reading=True)
        other._repo.retrying(other._repo.backend.create)
        return other._receive(selected, self._repo, pulling=False)

    def pull(self, url: Location, *refs: Ref, run: str | None = None) -> Copied:
        """Copies the steps named, or else all, from another store."""
        other = self._other(url)
        selected = other._select(refs, run, reading=True)
        create_folder(self._repo)
        return self._receive(selected, other._repo, pulling=True)

    def verify(self, *, repair_from: Location | None = None, run: str | None = None) -> Verified:
        """Decodes everything that the steps need. With `repair_from`, fetches what is damaged from there."""
        repo = self._repo
        repo.index.damaged.clear()
        histories = self._histories(run)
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
        theirs = source._histories(None)

        def work() -> None:
            for checkpoint in found:
                mend(repo, checkpoint.copies, source._repo)
            for damage in (damage for damage in lost if damage.run in theirs):
                copy_checkpoints(theirs[damage.run].checkpoints, repo, pulling=True)
            self._collector.ledger.survey()
            if not self._collector.ledger.unreadable:
                self._collector.collect(THOROUGH_WASTE)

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
            steps, sent = [], 0
            for history, checkpoints in selected.items():
                copied, added = copy_checkpoints(checkpoints, repo, pulling=pulling)
                steps, sent = steps + describe(history, copied, source), sent + added
            return Copied(tuple(steps), sent)

        result = repo.transact("Add steps", work)
        local, remote = (repo, source) if pulling else (source, repo)
        held = remote.list_manifests()
        for history in selected:
            note_holdings(local, remote.url, history.run, held)
        return result

    def _transact(self, message: str, work: Callable[[], T]) -> T:
        self._require_folder()
        return self._repo.transact(message, work)

    def _require_folder(self) -> None:
        if self._repo.backend.is_folder and not os.path.isdir(self._repo.url):
            raise NotFoundError(f"there is no store at {self._repo.url}; check the path")

    def _histories(self, run: str | None) -> dict[str, History]:
        repo = self._repo
        self._require_folder()
        by_run: dict[str, list[Copy]] = {}
        for name in repo.list_manifests():
            by_run.setdefault(name.run, []).append(Copy(repo, name))
        if not repo.formatted and not by_run and not repo.backend.is_folder:
            raise NotFoundError(f"there is no store at {repo.url}; check the URL")
        by_run |= {name: settled_copies(repo, name) for name in repo.headers - by_run.keys()}
        if run is not None and (run := clean_run_name(run)) not in by_run:
            others = f"; it has {', '.join(map(repr, sorted(by_run)[:20]))}" if by_run else ", nor any other"
            raise NotFoundError(f"{repo.url} has no run {run!r}{others}")
        return {name: History.of(name, by_run[name]) for name in sorted(by_run) if run in (None, name)}

    def _history_of(self, ref: Ref, run: str | None, reading: bool) -> tuple[History, str]:
        self._require_folder()
        name, within = split_ref(ref, _run_name(run))
        if copies := settled_copies(self._repo, name):
            return History.of(name, copies), within
        if reading and run is None and ":" not in str(ref) and len(runs := self._histories(None)) == 1:
            (name,) = runs
        history = self._histories(name)[name]
        if not history.checkpoints:
            raise DamagedError(f"run {name!r} has had steps in {self._repo.url}, but none is left; pull them again")
        return history, within

    def _find(self, ref: Ref, run: str | None, reading: bool = True) -> tuple[History, Checkpoint]:
        history, ref = self._history_of(ref, run, reading)
        return history, history.resolve(ref)

    def _select(self, refs: Sequence[Ref], run: str | None, reading: bool) -> dict[History, list[Checkpoint]]:
        """The steps named, or else all, by run and in the order of saving."""
        if not refs:
            return {history: history.checkpoints for history in self._histories(run).values()}
        histories: dict[str, History] = {}
        chosen = set()
        for given in refs:
            history, ref = self._history_of(given, run, reading)
            chosen.add(histories.setdefault(history.run, history).resolve(ref))
        return {history: [c for c in history.checkpoints if c in chosen] for history in histories.values()}

    def _size(self) -> int:
        self._repo.list_packs()
        packs = sum(pack.size for pack in self._repo.index.packs.values())
        return packs + sum(name.size for name in self._repo.list_manifests())

    def _would_free(self, going: Sequence[Checkpoint]) -> int:
        ledger, packs = self._collector.ledger, self._repo.index.packs
        names = {copy.name for checkpoint in going for copy in checkpoint.copies}
        ledger.follow(ledger.manifests.keys() - names)
        ledger.settle()
        picked = self._collector.pick(set(), THOROUGH_WASTE, None)
        picked += [packs[pack_id] for pack_id in self._repo.index.doomed]
        return sum(name.size for name in names) + sum(pack.size - ledger.live_bytes[pack.id] for pack in picked)


def _run_name(run: str | None) -> str:
    return "main" if run is None else clean_run_name(run)

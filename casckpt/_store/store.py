"""The class `Store`, which does what the command line does. Its methods check their arguments, and hand the work on."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import closing
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from casckpt._backends.options import Options, pickled
from casckpt._backends.urls import open_backend
from casckpt._base.cpus import thread_count
from casckpt._base.display import Rows
from casckpt._base.errors import UsageError, warn
from casckpt._base.progress import Meter, Progress
from casckpt._base.tokens import redact
from casckpt._base.units import parse_count, parse_duration, parse_size
from casckpt._format.contents import Contents, tensors_in
from casckpt._format.names import clean_run_name
from casckpt._format.precision import parse_compact
from casckpt._format.selection import Patterns, Selection
from casckpt._store.copy.exchange import copy_steps
from casckpt._store.editing import RunEditor
from casckpt._store.following import Follower
from casckpt._store.gc.collector import Collector
from casckpt._store.gc.requested import collect, remove
from casckpt._store.history import loading, resolver
from casckpt._store.history.commit import Draft, clean_metrics
from casckpt._store.history.history import History
from casckpt._store.history.resolver import Ref, clean_tags
from casckpt._store.history.retention import Keep, Policy, best_rule, checked_keep, rules_of
from casckpt._store.repo.cache import ChunkCache
from casckpt._store.repo.repo import Repository
from casckpt._store.reports.info import StepInfo, describe, describe_with_config
from casckpt._store.reports.saves import Save, saves_of_runs
from casckpt._store.results import Collected, Copied, Verified
from casckpt._store.saving import save_files
from casckpt._store.scoring import add_score
from casckpt._store.verification import verify, verify_and_repair

# These, and numpy with them, are imported by the methods that need them, so that `ls` starts quickly.
if TYPE_CHECKING:
    from casckpt._files.export import Exported
    from casckpt._store.lazy import LazyStep
    from casckpt._store.reports.diff import Difference
    from casckpt._store.reports.du import Shown, Usage
    from casckpt._store.reports.estimate import Estimate
    from casckpt._store.reports.page import Report
    from casckpt._store.state_loader import StateLoader

T = TypeVar("T")
Location = str | os.PathLike[str]


def _selection(only: Patterns | None) -> Selection | None:
    return None if only is None else Selection(only)


class Store:
    """Reads and looks after the checkpoints in a folder or at a URL. Use one from one thread at a time.

    Where a method takes `run`, None means "main", or, for reading, the store's only run; `ls`, `push`, `pull`
    and `verify` then cover all runs. `progress(done, total)` is called with plain bytes. `cache` is a local folder
    that keeps what was loaded, so that the next step costs only what is new. `storage_options` are as for `Remote`.
    """

    def __init__(
        self,
        path_or_url: Location,
        *,
        threads: int | None = None,
        progress: Progress | None = None,
        cache: Location | None = None,
        storage_options: Options | None = None,
    ) -> None:
        self._threads = threads
        self._repo = Repository(
            open_backend(path_or_url, storage_options), thread_count(threads), meter=Meter(progress)
        )
        self._collector = Collector(self._repo)
        self._cache = None if cache is None else ChunkCache(cache)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles it as a call that opens the same place anew, with no `progress` and no ambient credential."""
        cache = self._cache and os.path.dirname(self._cache.folder)
        return pickled(type(self), self._repo.url, threads=self._threads, cache=cache)

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends its threads, and frees its memory. A later call starts anew."""
        self._repo.close()
        if self._cache:
            self._cache.free_memory()

    def __repr__(self) -> str:
        return redact(f"Store({self._repo.url!r})")

    def runs(self) -> list[str]:
        """Lists the names of the runs."""
        return list(resolver.copies_by_run(self._repo))

    def ls(self, *, run: str | None = None) -> list[StepInfo]:
        """Lists each run's steps, oldest save first. `run` may be a glob."""
        repo = self._repo
        return Rows(
            info
            for history in resolver.matching(repo, run).values()
            for checkpoint, info in zip(history.checkpoints, describe(history, history.checkpoints, repo), strict=True)
            # Another process may have pruned it since the listing.
            if not info.damaged or History.listed(repo, history.run).with_id(checkpoint.id)
        )

    def history(self, run: str | None = None) -> list[Save]:
        """Lists every save ever made, kept or not, oldest first in each run. `run` may be a glob."""
        return Rows(saves_of_runs(self._repo, run))

    def report(self, out: Location | None = None) -> "Report":
        """Makes an HTML page that compares the runs. It is written to `out`, if given, and a notebook shows it."""
        from casckpt._store.reports.page import make_report

        return make_report(self._repo, out)

    def info(self, ref: Ref = "latest", *, run: str | None = None) -> StepInfo:
        """Returns a step's metrics, tags, config and sizes."""
        return describe_with_config(*resolver.find(self._repo, ref, run), self._repo)

    def show(self, ref: Ref = "latest", *, run: str | None = None) -> "Shown":
        """Returns a step's `info`, with its tensors and files."""
        from casckpt._store.reports.du import shown

        history, checkpoint = resolver.find(self._repo, ref, run)
        return shown(describe_with_config(history, checkpoint, self._repo), checkpoint.open()[1])

    def du(self, *, run: str | None = None) -> "Usage":
        """Measures the bytes that each step needs, and what removing it alone would free."""
        from casckpt._store.reports.du import measure_usage

        return measure_usage(self._collector, run)

    def diff(self, a: Ref, b: Ref, *, run: str | None = None) -> "Difference":
        """Compares the config, metrics, tensors and files of `a` and `b`. Unchanged chunks are not read."""
        from casckpt._store.reports.diff import compare_steps

        old, new = (resolver.find(self._repo, ref, run)[1] for ref in (a, b))
        return compare_steps(old, new, self._cache)

    @staticmethod
    def estimate(
        *paths: Location, exclude: str | Iterable[str] = (), progress: Progress | None = None
    ) -> list["Estimate"]:
        """Measures what saving these files or folders in turn, as steps of a new store, would add. Writes nothing."""
        from casckpt._store.reports.estimate import estimate

        return Rows(estimate(paths, exclude, thread_count(None), progress))

    def load(self, ref: Ref = "latest", *, only: Patterns | None = None, run: str | None = None) -> Any:
        """Reads a step, or `only` some of its paths, and returns what it holds in built-in containers."""
        selection = _selection(only)
        load = partial(loading.load, only=selection, cache=self._cache)
        return loading.read_ref(self._repo, ref, run, selection, load)

    def load_into(
        self,
        state: MutableMapping[Any, Any],
        ref: Ref = "latest",
        *,
        only: Patterns | None = None,
        run: str | None = None,
    ) -> int:
        """Restores a step into the dict `state`, as `Run.resume` does, and returns the step.

        It writes nothing, leaves the global random number generators alone, and casts floats to the state's types.
        The state changes only once all is read and checked.
        """
        return self._loader.load_into(state, ref, run, _selection(only))

    def fetch(self, ref: Ref, only: Patterns | None = None, *, run: str | None = None) -> int:
        """Brings a step into the cache, and returns its number. The next `load_into` of `ref` makes no request."""
        return self._loader.fetch(ref, run, _selection(only))

    def follow(self, *, timeout: float | str | timedelta | None = None, run: str | None = None) -> Iterator[StepInfo]:
        """Yields the latest step's `info`, and then that of each newer latest, until none has come for `timeout`.

        It skips suspect steps. It waits for a store or run that is not there yet, and through outages. A step that
        lacks the metric for `best` is kept from rotation until it has it, or the next is asked for, or for six hours.
        """
        seconds = math.inf if timeout is None else 0 if timeout == 0 else parse_duration(timeout, "timeout")
        return Follower(self._repo, None if run is None else resolver.run_name(run), seconds).steps()

    def open(self, ref: Ref = "latest", *, run: str | None = None) -> "LazyStep":
        """Opens a step as a read-only mapping from paths to tensors. A slice reads only the chunks that it touches."""
        from casckpt._store.lazy import LazyStep

        checkpoint = resolver.find_for_loading(self._repo, ref, run)
        label = f"step {checkpoint.step} of run {checkpoint.run!r}"
        _, contents, reader = loading.open_step(checkpoint, self._cache)
        return LazyStep(label, contents, reader)

    def save(
        self,
        path: Location,
        step: int | None = None,
        *,
        metrics: Mapping[str, float] | None = None,
        tags: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        best: str | None = None,
        best_mode: str | None = None,
        run: str | None = None,
        precision: Literal["compact"] | None = None,
        public: bool = False,
    ) -> StepInfo:
        """Stores a file or folder as a step above the latest. By default, the step is the number in its name.

        `best` is the metric that the ref "best" goes by from now on. `precision="compact"` rounds the optimizer's
        moments. A repo or bucket that anyone can read needs `public`, here and in `push` and `pull`.
        """
        from casckpt._files import scan
        from casckpt._files.trainers import step_of

        run = resolver.run_name(run)
        step = parse_count(step_of(path) if step is None else step, "the step", least=0)
        metrics, tags = clean_metrics(metrics), clean_tags(tags)
        rule = None if best is None else best_rule(Keep(best=best, best_mode=best_mode))
        rounding = parse_compact(precision)
        own_folder = self._repo.backend.folder
        scanned = scan(path, exclude=exclude, skip=[own_folder] if own_folder else [])
        if not scanned.files:
            raise UsageError(f"{os.fspath(path)!r} has no files to save")
        draft = Draft(step, Contents(files=scanned.files), metrics, tags, scanned, rounding, keep=rules_of(None))
        info = save_files(self._collector, run, draft, rule, public=public)
        scanned.require_whole(step)
        return info

    def restore(self, ref: Ref, out: Location, *, overwrite: bool = False, run: str | None = None) -> None:
        """Writes a step's files into the folder `out`, byte for byte."""
        checkpoint = resolver.find_for_loading(self._repo, ref, run)
        if tensors := tensors_in(loading.restore_files(checkpoint, out, overwrite, self._cache).tree):
            warn(f"step {checkpoint.step} also has {len(tensors):,} tensors that are in no file; export gives those")

    def export(
        self,
        ref: Ref,
        out: Location,
        *,
        only: Patterns | None = None,
        dtype: object = None,
        format: str = "safetensors",
        average: Ref | Iterable[Ref] = (),
        weights: str | Iterable[float] | None = None,
        merge_lora: bool = False,
        follow: bool | Sequence[str] = False,
        max_shard_size: int | str = "5 GB",
        overwrite: bool = False,
        run: str | None = None,
    ) -> "Exported":
        """Writes a step as plain files, with its config and tokenizer files, to a folder or URL.

        `format` is "safetensors", "peft" for an adapter, or "torch" for what `torch.save` writes. `average` names
        further steps, or ranges as "A..B": the floats are then the means over all, by `weights` if given, and the rest
        comes from `ref`. `merge_lora` merges a PEFT adapter into its model. With `follow` it never returns, and keeps
        the folder at the newest healthy step; as a list, it is a command to run after each, given the step and folder.
        """
        from casckpt._files.export import ExportOptions
        from casckpt._store.history.exporting import Exporter

        choice = ExportOptions(only, dtype, format, parse_size(max_shard_size, "max_shard_size"), merge_lora)
        exporter = Exporter(self._repo, self._cache, run, choice, overwrite)
        if follow and (average or weights is not None):
            raise UsageError("an export that follows cannot average too; leave out one of the two")
        return exporter.follow(ref, out, follow) if follow else exporter.export(ref, out, average, weights)

    def tag(self, ref: Ref, name: str, *, delete: bool = False, local: bool = False, run: str | None = None) -> None:
        """Names a step, which keeps it from rotation. A tag that is in use moves.

        Unless `local`, the change is also made in the remotes that the run last had in this store, or it raises.
        """
        tag = resolver.tag_text(name) if delete else clean_tags([name])[0]
        with closing(RunEditor(self._collector, ref, run, local=local)) as editor:
            editor.tag(tag, delete=delete)

    def rewind(self, ref: Ref, *, local: bool = False, run: str | None = None) -> StepInfo:
        """Makes a stored step the latest, which abandons those that do not lead to it. `local` is as for `tag`."""
        with closing(RunEditor(self._collector, ref, run, local=local)) as editor:
            return editor.rewind()

    def rename(self, old: str, new: str) -> None:
        """Renames a run with its steps, tags and history, here and in its remotes. No chunk is copied.

        The old name is refused from then on, until `rm(run=old, all=True)` frees it. A second call finishes a rename
        that was cut off, and moves what a running job has saved since.
        """
        with closing(RunEditor(self._collector, "latest", clean_run_name(old), local=False)) as editor:
            editor.rename(clean_run_name(new))

    def set_metrics(self, ref: Ref, metrics: Mapping[str, float], *, run: str | None = None) -> None:
        """Adds metrics to a stored step, or replaces their values. They count for `best`, in its trainer too."""
        self._transact("Set metrics", partial(add_score, self._repo, ref, run, clean_metrics(metrics)))

    def rm(self, *refs: Ref, run: str | None = None, all: bool = False, everywhere: bool = False) -> Collected:
        """Removes steps, tagged or not, and frees their space. If a ref is unknown, none is removed.

        `all` removes the whole of `run` with its history, and `everywhere` also from its remotes.
        """
        if all and refs:
            raise UsageError("name the steps to remove, or a whole run with --run NAME --all, but not both")
        if all and run is None:
            raise UsageError("--all removes a whole run, so name it with --run NAME; `casckpt runs` lists them")
        if everywhere and not all:
            raise UsageError("--everywhere goes with --all; remove single steps from a remote by its URL")
        if all:
            with closing(RunEditor(self._collector, "latest", run, local=not everywhere)) as editor:
                return editor.remove_run()

        def remove_steps() -> Collected:
            select = partial(resolver.select, self._repo, refs, run, reading=False)
            return remove(self._collector, resolver.confirmed([self._repo], select) if refs else {})

        return self._transact("Remove steps", remove_steps)

    def gc(
        self,
        keep: Keep | None = None,
        *,
        dry_run: bool = False,
        squash_history: bool = False,
        run: str | None = None,
    ) -> Collected:
        """Applies `keep` to one run, or to each that a glob matches, and frees what no step of any run needs.

        With no rule, no step goes. The best steps by the run's recorded rule stay too; `rm` removes them.
        `squash_history` also drops a Hub repo's whole git history.
        """
        return self._gc(keep, dry_run, squash_history, run, keep_best=True)

    def _gc(
        self,
        keep: Keep | None,
        dry_run: bool,
        squash_history: bool,
        run: str | None,
        keep_best: bool,
        among: Collection[str] | None = None,
    ) -> Collected:
        """Does `gc`. Without `keep_best`, the best steps by the recorded rule may go too. `among` narrows a glob."""
        repo = self._repo
        policy = Policy(keep, spares="best" if keep_best else "nothing") if checked_keep(keep) else None
        if squash_history and not repo.backend.has_transactions:
            repo.backend.squash_history()  # Without commits it refuses: better before any step goes.
        work = partial(collect, self._collector, policy, run, among, dry_run=dry_run)
        collected = self._transact("Collect garbage", work)
        if squash_history and not dry_run:
            repo.retrying(repo.backend.squash_history)
        return collected

    def push(
        self, url: Location, *refs: Ref, only: Patterns | None = None, run: str | None = None, public: bool = False
    ) -> Copied:
        """Copies the steps named, or else all, to another store: whole, or `only` some paths. Nothing is removed."""
        with closing(self._other(url)) as other:
            return copy_steps(self._repo, Collector(other), refs, run, _selection(only), pulling=False, public=public)

    def pull(
        self, url: Location, *refs: Ref, only: Patterns | None = None, run: str | None = None, public: bool = False
    ) -> Copied:
        """Copies the steps named, or else all, from another store: whole, or `only` some paths."""
        with closing(self._other(url)) as other:
            return copy_steps(other, self._collector, refs, run, _selection(only), pulling=True, public=public)

    def verify(self, *, repair_from: Location | None = None, run: str | None = None) -> Verified:
        """Decodes everything that the steps need. With `repair_from`, fetches what is damaged from there."""
        if repair_from is None:
            return verify(self._repo, run)
        with closing(self._other(repair_from)) as source:
            return verify_and_repair(self._collector, run, source)

    @cached_property
    def _loader(self) -> "StateLoader":
        from casckpt._store.state_loader import StateLoader

        return StateLoader(self._repo, self._cache)

    def _other(self, url: Location) -> Repository:
        other = Repository(open_backend(url), self._repo.threads, meter=self._repo.meter)
        if other.url == self._repo.url:
            raise UsageError(f"{other.url} is the store itself; name another folder or URL")
        return other

    def _transact(self, message: str, work: Callable[[], T]) -> T:
        resolver.require_folder(self._repo)
        return self._repo.transact(message, work)

"""`Store.load_into`, and `Store.fetch`, which prepares it so that it makes no request."""

from collections.abc import MutableMapping
from typing import Any, NamedTuple

from casckpt._base.errors import NoSpaceError, UsageError
from casckpt._files.states import holds_only_files, state_in_files
from casckpt._format.casting import OutOfRangeError
from casckpt._format.contents import Fetcher, tensors_in
from casckpt._format.selection import Selection
from casckpt._state import RestorePlan, plan_restore
from casckpt._state.tensor_reader import TensorReader
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.loading import OpenStep, open_step, read_ref
from casckpt._store.history.resolver import Ref, run_name, split_ref
from casckpt._store.repo.cache import CacheSource, ChunkCache
from casckpt._store.repo.repo import Repository


class _Prefetched(NamedTuple):
    """A step that is in the cache, with the run and the ref by which the caller named it."""

    checkpoint: Checkpoint
    step: OpenStep
    run: str
    ref: str

    def answers(self, run: str, ref: str, needed: Selection | None) -> bool:
        """Whether this is the step that is asked for, by the same ref or by its number, in a copy that will do."""
        checkpoint = self.checkpoint
        is_named = run in (self.run, checkpoint.run) and ref in (self.ref, str(checkpoint.step), checkpoint.label)
        return is_named and self.step.copy.holds(needed)


class StateLoader:
    """Loads the steps of one store into live states."""

    def __init__(self, repo: Repository, cache: ChunkCache | None) -> None:
        self._repo = repo
        self._cache = cache
        self._prefetched: _Prefetched | None = None

    def load_into(self, state: MutableMapping[Any, Any], ref: Ref, run: str | None, only: Selection | None) -> int:
        """Reads and checks all that the state needs, then changes the state, and returns the step."""
        if not isinstance(state, MutableMapping):
            kind = type(state).__name__
            raise UsageError(f"load_into restores into a dict, such as {{'model': model}}, not a {kind}")
        # A partial copy will do if it has all the entries of the state.
        entries = [key for key in map(str, state) if key.strip()]
        needed = only or (Selection(entries) if entries else None)

        def read(checkpoint: Checkpoint) -> tuple[int, RestorePlan]:
            return checkpoint.step, self._read(state, open_step(checkpoint, self._cache), only)

        ready, self._prefetched = self._prefetched, None
        if ready and ready.answers(*split_ref(ref, run_name(run)), needed):
            step, plan = ready.checkpoint.step, self._read(state, ready.step, only)
        else:
            step, plan = read_ref(self._repo, ref, run, needed, read)
        plan.apply()
        return step

    def _read(self, state: MutableMapping[Any, Any], step: OpenStep, only: Selection | None) -> RestorePlan:
        """Reads the step, and returns a plan that can be applied to `state` even if the store then goes away."""
        copy, contents, reader = step
        cache = self._cache
        fetcher: Fetcher = reader
        if holds_only_files(contents):
            contents, fetcher = state_in_files(contents, reader, state)
        plan = plan_restore(state, contents, only=only.patterns if only else None, is_resume=False)
        try:
            plan.fetch(fetcher, may_defer=cache is not None, reused=cache.memory if cache else None)
        except OutOfRangeError:
            raise
        except UsageError as error:
            raise UsageError(f"{error}{'' if cache else ', or stage it on a disk with Store(cache=FOLDER)'}") from None
        if plan.reads_again and not (reader.cache and reader.cache.can_read_again()):
            raise UsageError(
                f"step {copy.name.step} fits neither in the free memory nor in the cache, so nothing was restored; "
                "give the cache more room, or load a part with only=..."
            )
        return plan

    def fetch(self, ref: Ref, run: str | None, only: Selection | None) -> int:
        """Brings a step into the cache, remembers it for the next `load_into`, and returns its number."""
        if not (cache := self._cache):
            raise UsageError("fetch fills a cache, and this Store has none; make it with Store(url, cache=FOLDER)")

        def read(checkpoint: Checkpoint) -> int:
            _, contents, reader = step = open_step(checkpoint, cache)
            fetcher: Fetcher = reader
            if holds_only_files(contents):
                contents, fetcher = state_in_files(contents, reader)
            # Read as `load_into` will, so that it finds the tensors in its memory.
            tensors = TensorReader()
            for tensor in tensors_in((only.subset(contents, checks_excluded=False) if only else contents).tree):
                tensors.want_slabs(tensor)
            tensors.fetch(fetcher, may_defer=True, reused=cache.memory)
            if not (reader.cache and reader.cache.can_read_again()):
                raise NoSpaceError(
                    f"the cache {cache.folder} cannot keep step {checkpoint.step}; give it a writable folder on a disk "
                    "with more room, or fetch a part with only=..."
                )
            reader.cache = CacheSource(cache, contents.plain_size)
            self._prefetched = _Prefetched(checkpoint, step, *split_ref(ref, run_name(run)))
            return checkpoint.step

        self._prefetched = None
        return read_ref(self._repo, ref, run, only, read)

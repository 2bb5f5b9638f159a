"""A step that `Store.fetch` has brought into the cache, and that the next `load_into` reads with no request."""

from dataclasses import dataclass

from casckpt._base.errors import NoSpaceError
from casckpt._files.states import holds_only_files, state_in_files
from casckpt._format.contents import Fetcher, tensors_in
from casckpt._format.selection import Selection
from casckpt._state.tensor_reader import TensorReader
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.loading import OpenStep, open_step
from casckpt._store.history.resolver import Ref, run_name, split_ref
from casckpt._store.repo.cache import CacheSource, ChunkCache


@dataclass(frozen=True)
class Prefetched:
    checkpoint: Checkpoint
    step: OpenStep
    asked: tuple[str, str]
    """The run and the ref, as the caller named them."""

    def answers(self, ref: Ref, run: str | None, needed: Selection | None) -> bool:
        """Whether this is the step that is asked for, by the same ref or by its number, in a copy that will do."""
        checkpoint, (name, within) = self.checkpoint, split_ref(ref, run_name(run))
        refs = (self.asked[1], str(checkpoint.step), checkpoint.label)
        held = self.step.copy.record.only if self.step.copy.record else None
        has_enough = not self.step.copy.name.partial or bool(needed and held and Selection(held).holds(needed))
        return name in (self.asked[0], checkpoint.run) and within in refs and has_enough


def prefetch(
    checkpoint: Checkpoint, ref: Ref, run: str | None, only: Selection | None, cache: ChunkCache
) -> Prefetched:
    step = open_step(checkpoint, cache)
    contents, reader = step.contents, step.reader
    fetcher: Fetcher = reader
    if holds_only_files(contents):
        contents, fetcher = state_in_files(contents, reader)
    # Read as `load_into` will, so that it finds them in its memory.
    tensors = TensorReader()
    for tensor in tensors_in((only.subset(contents, checks_excluded=False) if only else contents).tree):
        tensors.want_slabs(tensor)
    tensors.fetch(fetcher, may_defer=True, reused=cache.memory)
    if not (reader.cache and reader.cache.can_read_again()):
        raise NoSpaceError(
            f"the cache {cache.folder} cannot keep step {checkpoint.step}; give it a writable folder on a disk with "
            "more room, or fetch a part with only=..."
        )
    reader.cache = CacheSource(cache, contents.plain_size)
    return Prefetched(checkpoint, step, split_ref(ref, run_name(run)))

"""Removes the manifests that a policy no longer keeps."""

from collections.abc import Callable, Collection
from functools import partial

from casckpt._base.errors import warn
from casckpt._base.units import format_size
from casckpt._format.pack import Entry
from casckpt._format.record import Record
from casckpt._store import chunks
from casckpt._store.collector import Collector
from casckpt._store.history import Checkpoint, History
from casckpt._store.repo import Repo
from casckpt._store.retention import Keep, retained, size_cap
from casckpt._store.revisions import drop_spare_copies
from casckpt._store.writer import ensure_header


def surplus(collector: Collector, history: History, keep: Keep | None, own: Record | None = None) -> list[Checkpoint]:
    """The checkpoints that can go. With `own`, a writer's last save, never one that it has not seen."""
    repo, ledger, run = collector.repo, collector.ledger, history.run
    cap = size_cap(keep)
    kept = retained(history, keep, own)
    if len(kept) == len(history.checkpoints) and not cap:
        return []
    ledger.survey()
    cost = None
    if cap and collector.size() > cap:
        cost = partial(_cost, collector)
        kept = retained(history, keep, own, cost)
        if (size := sum(map(cost(), kept))) > cap:
            warn(
                f"the latest, best and tagged steps of run {run!r} take {format_size(size)} in {repo.url}, "
                "more than max_size; they are kept all the same"
            )
    going = [checkpoint for checkpoint in history.checkpoints if checkpoint not in kept]
    if not going:
        return []
    _check_newest(collector, history)
    # A writer that was given up may have committed a torn checkpoint, which must not push out a whole one.
    held = _held(collector, history.checkpoints)
    if len(held) == len(history.checkpoints):
        return going
    kept = retained(History(run, held), keep, own, cost)
    return [
        checkpoint
        for checkpoint in going
        if checkpoint not in (kept if checkpoint in held else retained(History(run, [*held, checkpoint]), keep, own))
    ]


def rotate(
    collector: Collector,
    history: History,
    keep: Keep | None,
    own: Record | None,
    pinned: Collection[tuple[int, str]] = (),
) -> list[Checkpoint]:
    """Deletes the surplus, but for the `pinned` ids, and returns it. The packs are left to `collect`."""
    going = [checkpoint for checkpoint in surplus(collector, history, keep, own) if checkpoint.id not in pinned]
    remove(collector.repo, going)
    for checkpoint in history.checkpoints:
        if len(checkpoint.copies) > 1 and checkpoint not in going:
            drop_spare_copies(collector.repo, checkpoint)
    return going


def remove(repo: Repo, going: list[Checkpoint]) -> None:
    if going:
        ensure_header(repo, going[0].copies[0].name.run)
        repo.flush()
        repo.delete([copy.name.path for checkpoint in going for copy in checkpoint.copies])


def _held(collector: Collector, checkpoints: list[Checkpoint]) -> set[Checkpoint]:
    names = collector.ledger.held_manifests()
    return {
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.copies[0].name in names
        or any(name in names and name.partial == checkpoint.partial for _, name in checkpoint.copies)
    }


def _check_newest(collector: Collector, history: History) -> None:
    """On a disk, where it is cheap: older steps must not go for the sake of one that has rotted."""
    repo, ledger = collector.repo, collector.ledger
    for checkpoint in reversed(history.checkpoints) if repo.backend.is_folder else ():
        routes = {chunk: repo.index.held(chunk) for chunk in ledger.chunks_of(checkpoint.copies[0].name)}
        unchecked = [chunk for chunk, route in routes.items() if route and not route.entry.checked]
        for _ in repo.workers.map(lambda chunk: chunks.is_sound(repo, chunk), unchecked):
            pass
        ledger.settle()
        if _held(collector, [checkpoint]):
            return


def _cost(collector: Collector) -> Callable[[Checkpoint], int]:
    counted: set[Entry] = set()

    def adds(checkpoint: Checkpoint) -> int:
        entries = set().union(*(collector.ledger.entries_of(copy.name) for copy in checkpoint.copies)) - counted
        counted.update(entries)
        packed = sum(entry.length * entry.pack.size / entry.pack.index_offset for entry in entries)
        return round(packed) + sum(copy.name.size for copy in checkpoint.copies)

    return adds

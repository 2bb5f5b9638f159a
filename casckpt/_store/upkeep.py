"""Removing steps and collecting on request, with a report of what went."""

from collections.abc import Sequence
from dataclasses import dataclass

from casckpt._base.errors import UsageError
from casckpt._format.names import header_name
from casckpt._store import lookup
from casckpt._store.collector import THOROUGH_WASTE, Collector
from casckpt._store.history import Checkpoint, History
from casckpt._store.info import StepInfo, describe
from casckpt._store.repo import Repo
from casckpt._store.retention import Keep, size_cap
from casckpt._store.revisions import drop_spare_copies, remove_tag
from casckpt._store.rotation import remove, surplus

_PATIENCE = 2.0


@dataclass(frozen=True)
class Collected:
    removed: tuple[StepInfo, ...]
    freed_size: int
    waiting: bool
    """More can be freed once other writers have finished."""


def remove_steps(collector: Collector, selected: dict[History, list[Checkpoint]]) -> Collected:
    repo = collector.repo
    before, removed = stored_size(repo), []
    for history, going in selected.items():
        removed += describe(history, going, repo)
        for tag in (tag for tag, checkpoint in history.tags.items() if checkpoint in going):
            remove_tag(repo, history, tag, leaving=going)
        # The header goes first: alone, it would say that the steps were lost.
        if len(going) == len(history.checkpoints):
            repo.delete([header_name(history.run)])
        repo.delete([copy.name.path for checkpoint in going for copy in checkpoint.copies])
    collect_if_readable(collector)
    return Collected(tuple(removed), max(0, before - stored_size(repo)), collector.is_waiting)


def collect_if_readable(collector: Collector) -> None:
    """After a removal or a repair, which has done its job even if another step's manifest is still damaged."""
    collector.ledger.survey()
    if not collector.ledger.unreadable:
        collector.collect(THOROUGH_WASTE, patience=_PATIENCE)


def collect_garbage(collector: Collector, keep: Keep | None, run: str | None, dry_run: bool) -> Collected:
    repo = collector.repo
    histories, before = lookup.histories(repo, None), stored_size(repo)
    collector.ledger.survey()
    collector.require_readable_manifests()
    going, removed = [], []
    if keep:
        history = lookup.history_of(repo, "latest", run, reading=False)[0]
        _require_metric(history, keep)
        going = surplus(collector, history, keep)
        removed = describe(history, going, repo)
    if dry_run:
        return Collected(tuple(removed), _would_free(collector, going), waiting=False)
    remove(repo, going)
    collector.collect(THOROUGH_WASTE, size_cap(keep) if len(histories) == 1 else None, _PATIENCE)
    # Only now: a spare manifest stays while its twin's chunks are in doomed packs.
    gone = {checkpoint.id for checkpoint in going}
    for checkpoint in (checkpoint for history in histories.values() for checkpoint in history.checkpoints):
        if checkpoint.copies[1:] and checkpoint.id not in gone:
            drop_spare_copies(repo, checkpoint)
    return Collected(tuple(removed), max(0, before - stored_size(repo)), collector.is_waiting)


def _require_metric(history: History, keep: Keep) -> None:
    """A mistyped name would keep no best step, and so remove the very step that it was meant to save."""
    if keep.best:
        history.read_records()
        known = {
            metric for checkpoint in history.checkpoints if checkpoint.record for metric in checkpoint.record.metrics
        }
        if keep.best not in known:
            others = ", ".join(map(repr, sorted(known)[:20])) or "none"
            raise UsageError(f"no step of run {history.run!r} has the metric {keep.best!r}; its metrics: {others}")


def stored_size(repo: Repo) -> int:
    repo.list_packs()
    return sum(pack.size for pack in repo.index.packs.values()) + sum(name.size for name in repo.list_manifests())


def _would_free(collector: Collector, going: Sequence[Checkpoint]) -> int:
    """The first round alone: re-encoding may free more."""
    ledger, index = collector.ledger, collector.repo.index
    names = {copy.name for checkpoint in going for copy in checkpoint.copies}
    ledger.follow(ledger.manifests.keys() - names)
    ledger.settle()
    picked = collector.pick(set(), THOROUGH_WASTE, None) + [index.packs[pack_id] for pack_id in index.doomed]
    return sum(name.size for name in names) + sum(pack.size - ledger.live_bytes[pack.id] for pack in picked)

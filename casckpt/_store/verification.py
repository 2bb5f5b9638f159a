"""`Store.verify`: finds the steps that would not load, and mends them from another store."""

from dataclasses import replace

from casckpt._store.copy.repair import find_damage, repair
from casckpt._store.copy.sync import copy_checkpoints
from casckpt._store.gc import requested
from casckpt._store.gc.collector import Collector
from casckpt._store.history import resolver
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.repo.repo import Repository
from casckpt._store.results import Damage, Verified


def verify(repo: Repository, run: str | None) -> Verified:
    """Checks the steps of `run`, or of all runs."""
    return _check(repo, run)[0]


def verify_and_repair(collector: Collector, run: str | None, source: Repository) -> Verified:
    """Checks the steps, mends what it can, and checks again. It reads `source` only if it finds damage."""
    repo = collector.repo
    before, damaged = _check(repo, run)
    if not before.damaged:
        return before
    theirs = resolver.histories(source, None)

    def work() -> None:
        for checkpoint in damaged:
            repair(repo, checkpoint, [source])
        for damage in before.damaged:
            if damage.step is None and damage.run in theirs:
                copy_checkpoints(theirs[damage.run].checkpoints, repo, pulling=True, on_unreadable=lambda error: None)
        requested.remove(collector, {})

    repo.transact("Repair steps", work)
    after = verify(repo, run)
    still = {(damage.run, damage.step) for damage in after.damaged}
    return replace(after, repaired=tuple(damage for damage in before.damaged if (damage.run, damage.step) not in still))


def _check(repo: Repository, run: str | None) -> tuple[Verified, list[Checkpoint]]:
    """Reads every object anew. Returns the outcome, and the checkpoints that are damaged."""
    repo.forget()
    histories = resolver.histories(repo, run)
    resolver.require_store(repo)
    found = find_damage(repo, histories.values())
    empty = (name for name, history in histories.items() if not history.checkpoints)
    lost = [Damage(name, None, "it has had steps, but none is left") for name in empty]
    checked = sum(len(history.checkpoints) for history in histories.values())
    return Verified(checked, (*lost, *found.values()), ()), list(found)

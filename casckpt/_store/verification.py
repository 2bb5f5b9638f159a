"""`Store.verify`: finds the steps that would not load, and mends them from another store."""

from collections.abc import Callable
from dataclasses import replace

from casckpt._store.copy.repair import find_damage, repair
from casckpt._store.copy.sync import copy_checkpoints
from casckpt._store.gc import requested
from casckpt._store.gc.collector import Collector
from casckpt._store.history import resolver
from casckpt._store.repo.repo import Repository
from casckpt._store.results import Damage, Verified


def verify(collector: Collector, run: str | None, open_source: Callable[[], Repository] | None = None) -> Verified:
    """Checks the steps of `run`, or all. It opens the source, and mends from it, only if it finds damage."""
    repo = collector.repo
    repo.forget()
    histories = resolver.histories(repo, run)
    resolver.require_store(repo)
    found = find_damage(repo, histories.values())
    empty = (name for name, history in histories.items() if not history.checkpoints)
    lost = [Damage(name, None, "it has had steps, but none is left") for name in empty]
    checked = sum(len(history.checkpoints) for history in histories.values())
    if open_source is None or not (found or lost):
        return Verified(checked, (*lost, *found.values()), ())
    source = open_source()
    theirs = resolver.histories(source, None)

    def work() -> None:
        for checkpoint in found:
            repair(repo, checkpoint, [source])
        for damage in lost:
            steps = theirs.get(damage.run, histories[damage.run]).checkpoints
            copy_checkpoints(steps, repo, pulling=True, on_unreadable=lambda error: None)
        requested.remove(collector, {})

    repo.transact("Repair steps", work)
    after = verify(collector, run)
    still = {(damage.run, damage.step) for damage in after.damaged}
    return replace(after, repaired=tuple(d for d in (*lost, *found.values()) if (d.run, d.step) not in still))

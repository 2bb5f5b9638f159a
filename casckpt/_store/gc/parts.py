"""Prunes a node's parts of steps. They have no policy of their own, and stay while the first rank wants the step."""

from collections.abc import Collection

from casckpt._format.legacy.parts import COMPANION_SUFFIX, companion_run, is_part
from casckpt._store.gc.collector import Collector
from casckpt._store.gc.prune import prune
from casckpt._store.history.checkpoints import CheckpointId
from casckpt._store.history.history import History


def prune_parts(collector: Collector, run: str, wanted: Collection[CheckpointId]) -> None:
    """Removes the steps in parts that are not wanted, and what failed saves left. It is for nodes but the first."""
    repo = collector.repo
    repo.refresh()
    if repo.index.packs or repo.manifests:
        prune_companion_run(collector, run, wanted)
        collector.expects_garbage = True
        history = History(run).updated(repo)
        going = {checkpoint.id for checkpoint in history.checkpoints if checkpoint.in_parts}.difference(wanted)
        prune(collector, history, remove=going, quietly=True)


def prune_companion_run(collector: Collector, run: str, wanted: Collection[CheckpointId] | None = None) -> None:
    """Removes what an older release kept of the steps that are not wanted: by default, all but the run's own."""
    repo = collector.repo
    if any(name.endswith(COMPANION_SUFFIX) for name in repo.headers) and companion_run(run) in repo.headers:
        if wanted is None:
            wanted = {checkpoint.id for checkpoint in History(run).updated(repo).checkpoints if checkpoint.in_parts}
        history = History(companion_run(run)).updated(repo)
        if going := {c.id for c in history.checkpoints if is_part(c.copies[0].name, c.record)}.difference(wanted):
            prune(collector, history, remove=going, quietly=True)

"""Parts have no policy of their own. They stay for as long as the first rank wants their step."""

from collections.abc import Collection

from casckpt._store.gc.collector import Collector
from casckpt._store.gc.prune import prune
from casckpt._store.history.checkpoints import Checkpoint, CheckpointId, History
from casckpt._store.history.parts import parts_run


def prune_parts(collector: Collector, run: str, wanted: Collection[CheckpointId]) -> None:
    """Also frees what failed saves left, and removes the manifests that a former first rank had committed here."""
    repo = collector.repo
    repo.refresh()
    own = History(run).updated(repo)
    if stale := [c.id for c in own.checkpoints if c.id not in wanted and c.in_parts]:
        prune(collector, own, remove=stale, quietly=True)
    if repo.index.packs or repo.manifests:
        parts = History(parts_run(run)).updated(repo)
        collector.expects_garbage = True
        going = {c.id for c in parts.checkpoints if c.id not in wanted and _is_part(c)}
        prune(collector, parts, remove=going, quietly=True)


def _is_part(checkpoint: Checkpoint) -> bool:
    """A user's own run may have the same name as the parts."""
    return checkpoint.partial and (not checkpoint.record or checkpoint.record.only == ["*"])

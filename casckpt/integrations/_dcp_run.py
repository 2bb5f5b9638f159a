"""One `dcp.save` as one step of a `Run`, which saves, rotates and pushes it as it would its own."""

from collections.abc import Callable
from typing import Any

from casckpt._distributed.connection import Connection
from casckpt._distributed.rendezvous import Group
from casckpt._distributed.save import Merge
from casckpt._run.run import Run
from casckpt._store.history.checkpoints import History
from casckpt._store.history.commit import Draft, Lineage
from casckpt._store.history.resolver import resolve
from casckpt._store.history.retention import best_rule


class DcpRun(Run):
    @classmethod
    def on_every_rank(cls, path: str, name: str, group: Group | None, **options: Any) -> "DcpRun":
        try:
            return cls(path, name, group=group, background=False, **options)
        except Exception as error:
            if group:  # Or the others would wait for this rank.
                connection = Connection(group, name, lambda: False)
                connection.join()
                connection.leave(f"on rank {group.rank}: {error}")
            raise

    def store(self, step: int, describe: Callable[[], Draft], merge: Merge, parent: tuple[str, str] | None) -> str:
        """Collective. `describe` gives this rank's items. `parent` is the run and ref that training went back to.

        Returns what is to be raised once the step is pushed if the ranks disagree, or the best metric is misnamed.
        """
        team, saver = self._team, self._saver

        def lineage(history: History) -> Lineage:
            if not parent:
                way_out = "pass parent=STEP if training went back to that step, or give this run another name"
                return Lineage.without_resume(history, step, best_rule(self._keep), way_out)
            start = self._finder.find(parent[0], lambda source: resolve(source, parent[1]), parent[1])[1]
            return Lineage(history, start.record, best_rule(self._keep))

        with team.barrier(f"dcp.save of step {step}") as barrier:
            draft = describe()
            if not team.rank:
                self._begin_without_resume(lineage)
            team.propose(barrier, draft, [self._keep.best] if self._keep and self._keep.best else [])
        refusal = team.agree(barrier, draft)
        team.merge = merge
        saver.save(draft, final=True, sharded=team.arrange(draft, has_shards=team.size > 1, has_partitions=False))
        objections = (watch.objection(step, draft.metrics) for watch in self._best_metrics)
        return refusal or str(next(filter(None, objections), ""))

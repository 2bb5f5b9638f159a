"""Warns, once, of a rule for the best step whose metric neither a save nor an evaluator supplies."""

from collections.abc import Sequence

from casckpt._base.errors import warn
from casckpt._store.history.retention import Keep
from casckpt._store.repo.repo import Repo

_SAVES_TO_SPARE = 2


class BestMetricWatch:
    def __init__(self, keep: Keep | None, run: str, views: Sequence[Repo]) -> None:
        """The `views` belong to other threads. Only what those have read already is looked at."""
        self._awaited, self._saves, self._run, self._views = keep and keep.best, 0, run, views
        # An evaluator has until rotation takes the first step, and its score comes with the push after that.
        self._patience = ((keep and keep.last) or 1) + _SAVES_TO_SPARE

    def saved(self, metrics: dict[str, float]) -> None:
        self._saves += 1
        if self._awaited in metrics:
            self._awaited = None
        elif self._saves >= self._patience:
            self.conclude()

    def conclude(self) -> None:
        metric, self._awaited = self._awaited, None
        if metric and self._saves and not any(self._may_have(view, metric) for view in self._views):
            warn(
                f"no step so far has the metric {metric!r}, so no best step is kept; pass metrics={{{metric!r}: ...}}, "
                "or have an evaluator call set_metrics"
            )

    def _may_have(self, view: Repo, metric: str) -> bool:
        read = (view.score_metrics.get(path) for path, name in view.scores.items() if name.run == self._run)
        return any(metrics is None or metric in metrics for metrics in read)

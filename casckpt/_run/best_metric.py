"""Warns, once, of a rule for the best step whose metric no save supplies."""

from casckpt._base.errors import warn

_SAVES_TO_WAIT = 3


class BestMetricWatch:
    def __init__(self, metric: str | None) -> None:
        self._awaited, self._saves = metric, 0

    def saved(self, metrics: dict[str, float]) -> None:
        self._saves += 1
        if self._awaited in metrics:
            self._awaited = None
        elif metrics or self._saves >= _SAVES_TO_WAIT:
            self.conclude()

    def conclude(self) -> None:
        metric, self._awaited = self._awaited, None
        if metric and self._saves:
            warn(f"no save so far has the metric {metric!r}, so no best step is kept; pass metrics={{{metric!r}: ...}}")

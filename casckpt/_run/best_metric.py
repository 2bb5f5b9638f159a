"""Checks that the metric which decides the best step arrives, with the saves or from an evaluator."""

import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher

from casckpt._base.errors import UsageError, warn
from casckpt._format.score import ScoreName
from casckpt._store.history.retention import Keep
from casckpt._store.repo.repo import Repository

_SAVES_TO_SPARE = 2
_SYNONYMS = {
    **dict.fromkeys(["valid", "validation", "eval", "evaluation", "dev"], "val"),
    **{"accuracy": "acc", "perplexity": "ppl", "training": "train"},
}
_LIKENESS_OF_A_TYPO = 0.9


class MisnamedMetricError(UsageError):
    """Going on would rotate the best step out."""


class BestMetricWatch:
    """Watches the saves for the metric of one `Keep(best=...)`."""

    def __init__(self, keep: Keep, run: str, views: Sequence[Repository]) -> None:
        """The `views` belong to other threads. Only what those have read already is looked at."""
        self.metric, self._run, self._views = str(keep.best), run, views
        self._saves, self._has_come, self._has_warned = 0, False, False
        # An evaluator has until rotation takes the first step, and its score comes with the push after that.
        self._patience = (keep.last or 1) + _SAVES_TO_SPARE

    def look_alike(self, metrics: dict[str, float]) -> str | None:
        """The other name under which a save gives the metric, unless that has come under its own."""
        return None if self._has_come or self.metric in metrics else _look_alike(self.metric, metrics)

    def refuse_look_alike(self, step: int, metrics: dict[str, float]) -> None:
        if not (given := self.look_alike(metrics)) or self._is_scored():
            return
        self._has_warned = True
        raise MisnamedMetricError(
            f"step {step} is saved, but with the metric {given!r}, while Keep(best={self.metric!r}) waits for another "
            f"and would rotate the best step out; write Keep(best={given!r}), or rename the metric"
        )

    def saved(self, metrics: dict[str, float]) -> None:
        self._saves += 1
        self._has_come |= self.metric in metrics
        if self._saves >= self._patience:
            self.conclude()

    def conclude(self) -> None:
        """Says once that the rule has had nothing to choose from."""
        if self._saves and not self._has_come and not self._has_warned and not self._is_scored():
            self._has_warned = True
            warn(
                f"no step so far has the metric {self.metric!r}, so none is best yet; pass "
                f"metrics={{{self.metric!r}: ...}}, or have an evaluator call set_metrics"
            )

    def _is_scored(self) -> bool:
        """Whether an evaluator may have sent the metric. A score that has not been read yet may hold it."""
        for view in self._views:
            scores = (name for name in view.listing.side.values() if isinstance(name, ScoreName))
            read = (view.cache.parsed.get(name.path) for name in scores if name.run == self._run)
            if any(metrics is None or self.metric in metrics for metrics in read):
                return True
        return False


def _look_alike(wanted: str, given: Iterable[str]) -> str | None:
    """The name that means the same as `wanted`. A training loss is no look-alike of a validation loss."""
    words = _words(wanted)
    for name in given:
        other = _words(name)
        is_same = sorted(other) in (sorted(words), sorted(["val", *words]))
        has_same_numbers = re.findall("[0-9]+", name) == re.findall("[0-9]+", wanted)
        is_typo = SequenceMatcher(None, "".join(words), "".join(other)).ratio() >= _LIKENESS_OF_A_TYPO
        if is_same or (is_typo and has_same_numbers):
            return name
    return None


def _words(name: str) -> list[str]:
    words = re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name[:200]).lower())
    return [_SYNONYMS.get(word, word) for word in words if word != "epoch"]

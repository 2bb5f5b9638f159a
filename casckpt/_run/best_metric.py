"""Checks that the metric which decides the best step arrives, with the saves or from an evaluator."""

import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher

from casckpt._base.errors import UsageError, warn
from casckpt._format.score import ScoreName
from casckpt._store.history.commit import Draft
from casckpt._store.history.retention import Keep
from casckpt._store.repo.repo import Repository

_MOST_NAMED = 20
_SYNONYMS = {
    **dict.fromkeys(["valid", "validation", "eval", "evaluation", "dev"], "val"),
    **{"accuracy": "acc", "perplexity": "ppl", "training": "train"},
}
_LIKENESS_OF_A_TYPO = 0.9


class MisnamedMetricError(UsageError):
    """A save gives the metric under another name, so going on would rotate the best step out."""


class BestMetricCheck:
    """Looks in the saves for the metric of one `Keep(best=...)`."""

    def __init__(self, keep: Keep, run: str, views: Sequence[Repository]) -> None:
        """The `views` belong to other threads. Only what those have read already is looked at."""
        self.metric, self._run, self._views = str(keep.best), run, views
        self._has_come = self._has_told = self._is_command_line = False
        self._other_metrics = set[str]()
        self._saves = 0
        # An evaluator has until rotation takes the first step, and its score comes with the push after that.
        self._patience = (keep.last or 1) + 2

    def look_alike(self, metrics: dict[str, float]) -> str | None:
        """Returns the other name under which a save gives the metric, unless that has come under its own."""
        return None if self._has_come or self.metric in metrics else _look_alike(self.metric, metrics)

    def refusal(self, draft: Draft) -> MisnamedMetricError | None:
        """Returns the error for a save that gives a look-alike, unless an evaluator sends the metric itself."""
        if not (given := self.look_alike(draft.metrics)) or self._is_scored():
            return None
        self._has_told = True
        rule = "--keep-best {!r}" if _is_image(draft) else "Keep(best={!r})"
        return MisnamedMetricError(
            f"step {draft.step} is saved, but with the metric {given!r}, while {rule.format(self.metric)} waits for "
            f"another and would rotate the best step out; write {rule.format(given)}, or rename the metric"
        )

    def note_save(self, draft: Draft) -> None:
        """Notes a save's metrics, and warns if the one that decides is overdue."""
        self._saves += 1
        self._has_come |= self.metric in draft.metrics
        if not self._has_come and not self._has_told:
            self._other_metrics.update(draft.metrics)
            self._is_command_line = _is_image(draft)
        if self._saves >= self._patience:
            self.warn_if_absent()

    def warn_if_absent(self) -> None:
        """Warns, once, if the rule has had nothing to choose from."""
        if self._has_come or self._has_told or not self._saves or self._is_scored():
            return
        self._has_told = True
        others = ", ".join(map(repr, sorted(self._other_metrics)[:_MOST_NAMED])) or "none"
        way_out = f"Pass metrics={{{self.metric!r}: ...}}, or have an evaluator call set_metrics"
        if self._is_command_line:
            way_out = "Give --keep-best one that the trainer logs, or writes as NAME=0.25 in a checkpoint's name"
        warn(f"no step so far has the metric {self.metric!r}, so none is best yet; they have {others}. {way_out}")

    def _is_scored(self) -> bool:
        """Tells whether an evaluator may have sent the metric. A score that has not been read yet may hold it."""
        for view in self._views:
            scores = (name for name in view.listing.side.values() if isinstance(name, ScoreName))
            read = (view.cache.parsed.get(name.path) for name in scores if name.run == self._run)
            if any(metrics is None or self.metric in metrics for metrics in read):
                return True
        return False


def _is_image(draft: Draft) -> bool:
    """Tells whether it is an image of a folder. Only the command line takes those."""
    return any(file.mtime is not None for file in draft.contents.files[:1])


def _look_alike(wanted: str, given: Iterable[str]) -> str | None:
    """Returns the name that means the same as `wanted`. A training loss is no look-alike of a validation loss."""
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
    """Splits a name in any style, such as `valLoss` or `eval/loss`, into words with one spelling each."""
    words = re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name[:200]).lower())
    return [_SYNONYMS.get(word, word) for word in words if word != "epoch"]

"""Whether the lowest or the highest value of a metric is best: as stated, as recorded, or as its name says."""

import re
from collections.abc import Iterable

from casckpt._base.errors import UsageError
from casckpt._format.record import Best, Record

_LOSS = re.compile(r"loss(es)?|err(ors?)?|ppl|perplexity|nll|xent|crossentropy|r?mse|map?e|[wc]er|fid|lpips|bp[bc]")
_ACCURACY = re.compile(
    r"acc(uracy)?|f1|au(c|roc|prc)|map|m?iou|dice|(sacre)?bleu|rouge(l|lsum)?|precision|recall|psnr|ssim|ndcg|mrr|reward"
)
_REVERSING = re.compile(r"neg(ative|ated)?|minus|inv(erse)?|drop|gap|delta|diff|reduction|improvement|scale|std|var")
"""Beside one of these words, as in `neg_loss` or `acc_drop`, the others say nothing."""


def mode_by_name(metric: str) -> str | None:
    """Returns "min" for a name like a loss's, "max" for one like an accuracy's, and None for any other."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", metric)
    words = re.findall(r"f1(?![0-9])|[a-z]+", spaced.lower())
    is_loss, is_accuracy, is_reversed = (any(map(kind.fullmatch, words)) for kind in (_LOSS, _ACCURACY, _REVERSING))
    if is_reversed:
        return None
    if is_loss and (not is_accuracy or words[-1] == "loss"):
        return "min"
    return "max" if is_accuracy and not is_loss else None


def recorded_mode(metric: str, records: Iterable[Record]) -> str | None:
    """Returns the direction in the first of the records that has a rule for the metric."""
    for record in records:
        if record.keep and record.keep.best == metric and record.keep.best_mode:
            return record.keep.best_mode
        if record.best and record.best.metric == metric:
            return record.best.mode
    return None


def possible_modes(best: Best, records: Iterable[Record]) -> list[str]:
    """Returns the rule's direction, or both if it is not stated and its name and the records leave it open."""
    if best.mode:
        return [best.mode]
    found = {recorded_mode(best.metric, records), mode_by_name(best.metric)}
    return [mode for mode in ("min", "max") if mode in found] or ["min", "max"]


def settled(best: Best | None, records: Iterable[Record]) -> Best | None:
    """Returns the rule with its direction filled in, and raises if that is left open."""
    if not best:
        return None
    mode, *others = possible_modes(best, records)
    if not others:
        return Best(best.metric, mode)
    if named := mode_by_name(best.metric):
        recorded = "min" if named == "max" else "max"
        problem = f"the run has recorded {best.metric!r} as {recorded!r}, but its name suggests {named!r}"
    else:
        problem = f"the name {best.metric!r} does not say whether its lowest or its highest value is best"
    raise UsageError(f"{problem}; pass best_mode='min' or 'max', which on the command line is --best-mode")


def has_doubtful_best(record: Record) -> bool:
    """Whether it rates the lowest accuracy best, and was saved by release 0.1, in which "min" was the default."""
    best = record.best
    return record.keep is None and best is not None and (best.mode, mode_by_name(best.metric)) == ("min", "max")

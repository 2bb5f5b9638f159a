"""Rounded and partial copies: how they are named and recorded, and which copy can stand in for which."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from casckpt._base.errors import NotFoundError
from casckpt._format import names
from casckpt._format.record import Record, Rules
from casckpt._format.selection import Selection
from casckpt._store.history.checkpoints import Checkpoint, Copy


@dataclass(frozen=True)
class Reduction:
    """What a remote takes of each checkpoint."""

    only: Selection | None = None
    precision: dict[str, str] = field(default_factory=dict)
    keep: Rules | None = None
    """The policy that its copies are kept under. By default, that of the originals."""

    def variant(self, source: str) -> str:
        """Returns the variant of a copy that is made from one of the variant `source`."""
        if not self.only and not self.precision:
            return source
        kind = "p" if self.only or source[0] == "p" else "r"
        return kind + names.short_hash((source, self.only and self.only.patterns, self.precision))

    def applied_to(self, record: Record) -> Record:
        """Returns the record of the copy. What was rounded depends on the tensors, and is left to the caller."""
        only = list(map(str, self.only.patterns)) if self.only else record.only
        return replace(record, keep=self.keep or record.keep, variant=self.variant(record.variant), only=only)

    def originals(self, copy: Copy, candidates: Iterable[Copy]) -> list[Copy]:
        """Returns the candidates from which `copy` can be made again. A rounded one never gives an exact one."""
        return [other for other in candidates if self.variant(other.name.variant) == copy.name.variant]

    def serving(
        self, source: Checkpoint, there: Checkpoint | None, is_whole: Callable[[Copy], bool]
    ) -> Checkpoint | None:
        """Returns the copies `there` that make sending this step needless, if one of them is whole."""
        variant = source.copies[0].name.variant
        # A reduced copy adds nothing beside a whole one, or beside its own source, other than its tags.
        for wanted in dict.fromkeys([self.variant(variant), *(() if self.only else ("w", variant))]):
            copies = [copy for copy in there.copies if copy.name.variant == wanted] if there else []
            if any(map(is_whole, copies)):
                return Checkpoint(copies)
        return None


AS_SAVED = Reduction()


def copies_holding(checkpoint: Checkpoint, only: Selection) -> Checkpoint:
    """Returns the step with only its copies that hold all of `only`. One made from another would claim too much."""
    if copies := [copy for copy in checkpoint.copies if copy.holds(only)]:
        return Checkpoint(copies)
    held = checkpoint.record.only if checkpoint.record else None
    raise NotFoundError(
        f"step {checkpoint.step} of run {checkpoint.run!r} is a partial copy that holds only {held!r}; "
        "ask for no more than that"
    )

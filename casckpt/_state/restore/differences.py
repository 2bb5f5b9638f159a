"""How a template differs from what was saved, and the errors that tell the user so."""

from collections import Counter
from typing import NamedTuple

from casckpt._base.errors import CasckptError, UsageError
from casckpt._format.contents import Path, Tensor, Tree, Typed, bare, path_text
from casckpt._state.adapter import Later, Unsupported

_MOST_LISTED = 40
_MOST_FOR_ONE_ENTRY = 10


class Mismatch(NamedTuple):
    """One difference. `problem` completes a sentence that starts with the path."""

    path: Path
    problem: str
    unless_doubted: str | None = None
    """The path of a parameter. If a module's loader may be about to resize that, this is no difference."""


class Mismatches:
    """The differences found in one restore. They are noted and not raised, so that one error lists them all."""

    def __init__(self) -> None:
        self.certain: list[Mismatch] = []
        """Those that stop the restore before it changes anything."""
        self.doubts: list[Mismatch] = []
        """Those that an object's own loader may cope with. They are reported only if it fails."""

    def raise_if_any(self) -> None:
        """Refuses the restore if there is a certain difference."""
        doubted = {path_text(doubt.path) for doubt in self.doubts}
        if found := [each for each in self.certain if each.unless_doubted not in doubted]:
            raise _nothing_restored(_listed(found))

    def after_rollback(self, path: Path, cause: BaseException | None) -> UsageError:
        """Returns the error for a loader that failed before anything was changed for good."""
        return _nothing_restored([*self._doubts_below(path), f"and its loader raised {_said(cause)}"])

    def after_failure(self, path: Path, cause: BaseException | None) -> CasckptError:
        """Returns the error for a restore that failed halfway."""
        message = (
            f"restoring {path_text(path)!r} failed, so the state is partly restored; build it afresh before "
            f"using it. The cause: {_said(cause)}"
        )
        return CasckptError("\n  ".join([message, *self._doubts_below(path)]))

    def _doubts_below(self, path: Path) -> list[str]:
        return _listed([doubt for doubt in self.doubts if doubt.path[: len(path)] == path])


def _nothing_restored(lines: list[str]) -> UsageError:
    return UsageError(
        "the state does not match the checkpoint, so nothing was restored:\n  "
        + "\n  ".join(lines)
        + "\nBuild the state as it was saved, or name the entries to restore with only=[...]"
    )


def _listed(mismatches: list[Mismatch]) -> list[str]:
    """Returns a few lines for each entry of the state, so that one wrong model does not hide the rest."""
    lines: list[str] = []
    counts: Counter[Path] = Counter()
    for path, problem, _ in mismatches:
        counts[path[:1]] += 1
        if counts[path[:1]] <= _MOST_FOR_ONE_ENTRY and len(lines) < _MOST_LISTED:
            lines.append(f"{path_text(path)} {problem}")
    left_out = len(mismatches) - len(lines)
    return [*lines, f"and {left_out} more"] if left_out else lines


def _said(error: BaseException | None) -> str:
    return str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"


class FailedAt(Exception):
    """Restoring the value at `path` failed. The error that it raised is the cause."""

    def __init__(self, path: Path) -> None:
        self.path = path


def naming_failure(path: Path, make: Later) -> Later:
    """Wraps a plan so that it raises `FailedAt`, with the innermost path that is known."""

    def named() -> object:
        try:
            return make()
        except FailedAt:
            raise
        except Exception as error:
            raise FailedAt(path) from error

    return named


def type_problem(template: object, saved: Tree) -> str:
    """Says that a template is of another type than the saved value."""
    saved = bare(saved)
    if isinstance(saved, Tensor):
        stored = f"a tensor of shape {saved.shape}"
    else:
        stored = "None" if saved is None else f"a value of type {_type_name(saved)}"
    return f"is of type {type(template).__name__}, but the checkpoint has {stored}"


def is_same_type(plain: object, saved: Tree) -> bool:
    """Whether a plain value has the type of a stored one. A list and a tuple count as the same."""
    if type(plain) in (list, tuple):
        return _type_name(saved) in ("list", "tuple")
    return type(plain).__name__ == _type_name(saved) or (type(plain) is bytes and isinstance(saved, Tensor))


def _type_name(saved: Tree) -> str:
    """Returns the name of a stored value's type. A packed container has that as its `meta`."""
    return str(saved.meta) if isinstance(saved, Typed) else type(saved).__name__


def array_problems(signature: tuple[object, ...], saved: Tensor) -> list[str]:
    """Says how an array's dtype and shape differ from those of a saved tensor."""
    if signature == (saved.dtype, saved.shape):
        return []
    pairs = zip(("dtype", "shape"), signature, (saved.dtype, saved.shape), strict=True)
    return [f"has {name} {own}, but {stored} in the checkpoint" for name, own, stored in pairs if own != stored]

"""How a template differs from what was saved, in words for the user."""

from typing import NamedTuple

from casckpt._format.contents import Path, Tensor, Tree, Typed, bare, path_text
from casckpt._state.adapter import Later, Opened


class Mismatch(NamedTuple):
    path: Path
    problem: str
    unless_doubted: str | None = None

    def __str__(self) -> str:
        return f"{path_text(self.path)} {self.problem}"


class FailedAt(Exception):
    """Restoring the object at `path` raised this one's cause."""

    def __init__(self, path: Path) -> None:
        self.path = path


def naming(path: Path, make: Later) -> Later:
    def named() -> object:
        try:
            return make()
        except FailedAt:
            raise
        except Exception as error:
            raise FailedAt(path) from error

    return named


def described(saved: Tree) -> str:
    saved = bare(saved)
    if isinstance(saved, Tensor):
        return f"a tensor of shape {saved.shape}"
    return "None" if saved is None else f"a value of type {_stored_type(saved)}"


def _stored_type(saved: Tree) -> str:
    """The name of its type, once it is unpacked."""
    return str(saved.meta) if isinstance(saved, Typed) else type(saved).__name__


def alike(inner: object, saved: Tree) -> bool:
    if type(inner) in (list, tuple):
        return _stored_type(saved) in ("list", "tuple")
    return type(inner).__name__ == _stored_type(saved) or (type(inner) is bytes and isinstance(saved, Tensor))


def unlike(signature: tuple[object, ...], saved: Tensor) -> list[str]:
    if signature == (saved.dtype, saved.shape):
        return []
    pairs = zip(("dtype", "shape"), signature, (saved.dtype, saved.shape), strict=True)
    return [f"has {name} {own}, but {stored} in the checkpoint" for name, own, stored in pairs if own != stored]


def is_same_class(opened: Opened, template: object, saved: Tree) -> bool:
    """Whether the template's class will do. Only a helper's has to be the one saved, though in any module."""
    if not opened.recipe or not opened.recipe.needs_class:
        return True
    name = saved.meta.get("class") if isinstance(saved, Typed) and isinstance(saved.meta, dict) else None
    return isinstance(name, str) and name.endswith(f":{type(template).__qualname__}")

"""The strings of a state, which are searched for access tokens."""

from collections.abc import Collection

from casckpt._base.tokens import holds_token
from casckpt._format.contents import CODE, Path, Tree, Typed


class Texts:
    """Collects them for one search of all, since a token is rare and a search has a high fixed cost."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._paths: list[Path] = []

    def add(self, text: str, path: Path) -> None:
        self._texts.append(text)
        self._paths.append(path)

    def with_tokens(self) -> dict[str, Path]:
        if not _holds_token("\n".join(self._texts)):
            return {}
        return {text: path for text, path in zip(self._texts, self._paths, strict=True) if _holds_token(text)}


def _holds_token(text: str) -> bool:
    return holds_token(text.encode(errors="replace"))


def without(tree: Tree, texts: Collection[str]) -> Tree:
    """The tree with these strings left out, as code is. Its `Typed` nodes are changed in place."""
    if isinstance(tree, str):
        return Typed(CODE, None) if tree in texts else tree
    if isinstance(tree, Typed):
        tree.value = without(tree.value, texts)
    if isinstance(tree, dict):
        return {key: without(child, texts) for key, child in tree.items()}
    if isinstance(tree, (list, tuple)):
        return type(tree)(without(child, texts) for child in tree)
    return tree

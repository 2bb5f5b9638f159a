"""Keeps access tokens out of what is stored of a state."""

from casckpt._base.tokens import holds_token
from casckpt._format.contents import Path

HOLDS_A_TOKEN = "it holds an access token. Keep that out of the state, as in an environment variable"


class TokenSearch:
    """Collects strings for one search of all, since a token is rare and a search has a high fixed cost."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._paths: list[Path] = []

    def add(self, text: str, path: Path) -> None:
        self._texts.append(text)
        self._paths.append(path)

    def found(self) -> dict[str, Path]:
        """The strings that hold a token, each with its place."""
        if not is_secret("\n".join(self._texts)):
            return {}
        return {text: path for text, path in zip(self._texts, self._paths, strict=True) if is_secret(text)}


def is_secret(value: str | bytes) -> bool:
    return holds_token(value.encode(errors="replace") if isinstance(value, str) else value)

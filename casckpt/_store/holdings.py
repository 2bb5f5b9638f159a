"""Notes, kept in a folder store, of which steps each remote held at the last contact. Only for display."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from casckpt._base.errors import CasckptError
from casckpt._format.frame import Frame, natural, typed
from casckpt._format.names import ManifestName, short_hash
from casckpt._store.repo import Repo

_NOTE = Frame("note", b"CASCKPTn", 16 << 20)


def note_holdings(local: Repo, url: str, run: str, held: Iterable[ManifestName]) -> None:
    rows = sorted({(name.sequence, name.author, name.partial) for name in held if name.run == run})
    if local.backend.is_folder:
        with suppress(CasckptError):  # A full or read-only disk must not fail a push.
            local.backend.put(f"remotes/{short_hash((url, run), 16)}.note", [_NOTE.seal([url, run, rows])])


def read_holdings(repo: Repo) -> dict[tuple[str, int, str], list[str]]:
    """By run, sequence number and author: the remotes' URLs."""

    def parse(value: Any) -> list[tuple[tuple[str, int, str], str]]:
        url, run, rows = value
        return [
            (
                (typed(run, str), natural(sequence), typed(author, str)),
                typed(url, str) + " (partial)" * bool(partial),
            )
            for sequence, author, partial in rows
        ]

    holdings: dict[tuple[str, int, str], list[str]] = {}
    for name in sorted(repo.names("remotes/")) if repo.backend.is_folder else ():
        with suppress(CasckptError):
            for key, url in _NOTE.open(repo.get(name, 0, _NOTE.limit + 1), parse) if name.endswith(".note") else ():
                holdings.setdefault(key, []).append(url)
    return holdings

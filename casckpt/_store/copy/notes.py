"""Notes, kept in a folder store, of which steps each remote held at the last contact.

They may be out of date, so they serve only reports and refusals, and never a removal.
"""

from contextlib import suppress
from typing import Any

from casckpt._base.errors import CasckptError
from casckpt._format.frame import Frame, natural, typed
from casckpt._format.names import short_hash
from casckpt._store.repo.repo import Repository

NOTE = Frame("note", b"CASCKPTn", 16 << 20)


def note_holdings(local: Repository, remote: Repository, run: str) -> None:
    """Notes the steps of the run that the remote's view last listed."""
    rows = sorted({(name.sequence, name.author, name.partial) for name in remote.manifests.values() if name.run == run})
    if local.backend.folder:
        with suppress(CasckptError):  # A full or read-only disk must not fail a push.
            name = f"remotes/{short_hash((remote.url, run), 16)}.note"
            local.backend.put(name, [NOTE.seal([remote.url, run, rows])])


def read_holdings(repo: Repository) -> dict[tuple[str, int, str], list[str]]:
    """Returns the URLs of the remotes that held each save, by its run, sequence number and author."""

    def parse(value: Any) -> list[tuple[tuple[str, int, str], str]]:
        url, run, rows = value
        url, run = typed(url, str), typed(run, str)
        return [
            ((run, natural(sequence), typed(author, str)), f"{url} (partial)" if partial else url)
            for sequence, author, partial in rows
        ]

    holdings: dict[tuple[str, int, str], list[str]] = {}
    notes = [name for name in repo.names("remotes/") if name.endswith(".note")] if repo.backend.folder else []
    for name in sorted(notes):
        with suppress(CasckptError):
            for key, url in NOTE.open(repo.get(name, 0, NOTE.limit + 1), parse):
                holdings.setdefault(key, []).append(url)
    return holdings

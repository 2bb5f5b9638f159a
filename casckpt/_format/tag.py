"""A tag mark says that one checkpoint has a tag, or has it no longer. It lies beside the manifests."""

import re
from typing import NamedTuple

from casckpt._base.errors import DamagedError
from casckpt._format.frame import Frame, natural, require, typed
from casckpt._format.names import CHECKPOINT, OBJECT_ID, short_hash, step_folder, unescaped_run

MARK = Frame("tag", b"CASCKPTg", 1 << 16)

_NAME = re.compile(rf"{CHECKPOINT}-([0-9a-f]{{16}})-({OBJECT_ID})\.tag")


class TagMark(NamedTuple):
    """Says whether a tag is present. Of all the marks for one tag in a run, the highest decides."""

    version: int
    present: bool


class MarkName(NamedTuple):
    """The name of the object that holds one tag and its mark."""

    run: str
    sequence: int
    step: int
    author: str
    digest: str
    """A hash of the tag and the mark, so that a listing shows whether another store has the same."""
    id: str
    """New for each put."""

    @property
    def path(self) -> str:
        folder = step_folder(self.run, self.sequence)
        return f"{folder}{self.sequence}-{self.step}-{self.author}-{self.digest}-{self.id}.tag"

    @classmethod
    def parse(cls, path: str) -> "MarkName | None":
        match = _NAME.fullmatch(path)
        if not match or (run := unescaped_run(match[1])) is None:
            return None
        name = cls(run, int(match[2]), int(match[3]), match[4], match[5], match[6])
        return name if name.path == path else None


def mark_digest(tag: str, mark: TagMark) -> str:
    return short_hash((tag, *mark), 16)


def seal_mark(name: MarkName, tag: str, mark: TagMark) -> bytes:
    # Each version is above the highest in the store. Past the limit, it could not be read back.
    if mark.version >= 2**63:
        raise DamagedError(
            f"a step of run {name.run!r} has an impossible tag version, which none can follow; "
            "remove that step, or use another run"
        )
    return MARK.seal([name.id, tag, *mark])


def parse_mark(name: MarkName, data: bytes) -> tuple[str, TagMark]:
    def parse(value: object) -> tuple[str, TagMark]:
        object_id, tag, version, present = typed(value, list)
        mark = TagMark(natural(version), typed(present, bool))
        require((object_id, mark_digest(typed(tag, str), mark)) == (name.id, name.digest), "it has another's name")
        return tag, mark

    return MARK.open(data, parse)
